//! Texts that are too long to be read whole, and train from the cache of token ids.

use std::fs;

use crate::inputs::gzip;
use crate::scratch::{FAILURE, Scratch, WRONG_CALL, prose, tiny};

pub const BRIEFLY: &str = "--set train.max_steps=3 --set data.valid_fraction=1e-5 --set data.test_fraction=1e-5";

/// Just over the 16 MiB that are read whole, with line ends that the pieces of a stream can cut in two.
pub fn long_text() -> String {
    let block = prose(50).replace(' ', "\r\n");
    block.repeat((17 << 20) / block.len())
}

fn cache_files(scratch: &Scratch) -> Vec<String> {
    let entries = fs::read_dir(scratch.path(".cache/tokens")).into_iter().flatten();
    entries.map(|entry| format!(".cache/tokens/{}", entry.unwrap().file_name().display())).collect()
}

#[test]
fn a_mapped_text_trains_the_same_model_as_one_in_memory() {
    let (scratch, text) = (Scratch::new(), long_text());
    // Packed, it is short enough to be read whole.
    scratch.write("packed.gz", gzip(&text));
    let (first, second) = text.split_at(text.match_indices('\n').nth(1 << 20).unwrap().0 + 1);
    scratch.write("folder/a.txt", first.trim_end());
    scratch.write("folder/b.txt", second);
    for (index, recipe) in ["char-lm", "word-lm --set words.line_ends=true"].into_iter().enumerate() {
        let train = |data: &str| {
            let run = format!("{data}-{index}");
            scratch.ok(&tiny(&format!("{BRIEFLY} --data {data} --out {run} --json")).replace("char-lm", recipe));
            let manifest: serde_json::Value =
                serde_json::from_slice(&scratch.read(&format!("{run}/run.json"))).unwrap();
            let files = ["weights.safetensors", "test.txt"].map(|file| scratch.read(&format!("{run}/{file}")));
            (manifest["sha256"].clone(), files)
        };
        let expected = train("packed.gz");
        assert_eq!(cache_files(&scratch).len(), index);
        assert!(train("folder") == expected && cache_files(&scratch).len() == index + 1, "{recipe}");
    }
}

#[test]
fn the_cache_is_used_again_unless_it_is_damaged_or_stale() {
    let scratch = Scratch::new();
    scratch.write("long.txt", long_text());
    let train = |flags: &str| scratch.ok(&tiny(&format!("{BRIEFLY} --data long.txt --json {flags}"))).err;
    assert!(train("--out first").contains("preparing long.txt"));
    for flags in ["--out second", "--out first --resume"] {
        assert!(train(flags).contains("using the copy of long.txt"));
    }
    let [file] = &cache_files(&scratch)[..] else { panic!("one text has one file") };
    scratch.write(file, &scratch.read(file)[1000..]);
    assert!(train("--out third").contains("preparing long.txt"));
    assert!(scratch.same_weights("first", "second") && scratch.same_weights("first", "third"));
    // There is a window for each token, whose order is not stored.
    train("--out last --set model.predict=last");

    scratch.write("long.txt", long_text() + "more");
    scratch.refuses(&tiny(&format!("{BRIEFLY} --data long.txt --out first --resume")), WRONG_CALL, "text has changed");
    assert_eq!(cache_files(&scratch).len(), 1);
    fs::remove_dir_all(scratch.path(".cache")).unwrap();
    scratch.write(".cache", "a file");
    scratch.refuses(&tiny(&format!("{BRIEFLY} --data long.txt")), FAILURE, "cannot create");
}
