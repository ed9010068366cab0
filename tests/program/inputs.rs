//! Text in the forms that people have it.

use std::fs::File;
use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use refrain::data::MAX_TEXT_BYTES;

use crate::scratch::{FAILURE, Scratch, prose, tiny};

pub fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn every_form_of_a_text_trains_the_same_model() {
    let (scratch, text) = (Scratch::trained(), prose(200));
    let (first, second) = text.split_at(prose(80).len());
    scratch.write("marked.txt", format!("\u{feff}{text}"));
    scratch.write("windows.txt", text.replace('\n', "\r\n"));
    scratch.write("utf16.txt", format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_be_bytes).collect::<Vec<_>>());
    scratch.write("unmarked.txt", text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    scratch.write("members.gz", [gzip(first), gzip(second)].concat());
    scratch.write("folder/a.txt", first.trim_end());
    scratch.write("folder/b/c.gz", gzip(second));
    scratch.write("folder/empty.txt", "");
    scratch.write("folder/.git/config", "hidden");
    scratch.write("folder/photo.png", b"\x89PNG\0\0");
    #[cfg(unix)]
    for (target, link) in [("nowhere", "folder/dangling"), ("..", "folder/b/up")] {
        std::os::unix::fs::symlink(target, scratch.path(link)).unwrap();
    }
    scratch.ok(&tiny("--data text.txt --out folder/a-run --set train.max_steps=1"));

    let forms = [
        ("marked.txt", ""),
        ("windows.txt", ""),
        ("utf16.txt", "read utf16.txt as UTF-16BE"),
        ("unmarked.txt --encoding utf-16le", "as UTF-16LE"),
        ("members.gz", ""),
        ("folder", "photo.png is binary"),
    ];
    for (index, (data, remark)) in forms.iter().enumerate() {
        let printed = scratch.ok(&tiny(&format!("--data {data} --out {index} --json")));
        assert!(scratch.same_weights("run", &index.to_string()) && printed.err.contains(remark), "{data}");
    }
}

#[test]
fn unusable_files_get_their_cause() {
    let scratch = Scratch::new();
    scratch.write("empty", "");
    scratch.write("blank", "\u{feff} \n\n");
    scratch.write("tiny", "hello\n");
    scratch.write("one", "a");
    scratch.write("binary", (0..=255).cycle().take(5000).collect::<Vec<u8>>());
    scratch.write("cut.gz", &gzip(&prose(200))[..300]);
    scratch.write("latin", b"one\ncaf\xe9\n");
    scratch.write("photos/a.png", b"\x89PNG\0\0");
    File::create(scratch.path("huge")).unwrap().set_len(MAX_TEXT_BYTES + 1).unwrap();
    let files = [
        ("missing", "cannot read missing"),
        ("empty", "empty is empty"),
        ("blank", "blank is empty"),
        ("tiny", "tiny is too short"),
        ("one", "one is too short"),
        ("binary", "binary is binary, not text"),
        ("cut.gz", "cannot unpack cut.gz"),
        ("latin --encoding utf-8", "latin is not valid UTF-8 on line 2"),
        ("photos", "photos is empty"),
        ("huge", "huge is binary"),
        ("text.txt --valid empty", "empty is empty"),
        ("text.txt --test missing", "cannot read missing"),
    ];
    for (data, reason) in files {
        scratch.refuses(&tiny(&format!("--data {data} --out run")), FAILURE, reason);
    }
    assert!(!scratch.path("run").exists());
}

#[test]
fn transliteration_is_kept_with_the_model() {
    let scratch = Scratch::new();
    scratch.ok(&tiny("--data text.txt --out run --set text.ascii=true"));
    assert!(scratch.read("run/vocabulary.json").is_ascii());
    assert_eq!(scratch.json("eval run --device cpu --data text.txt")["unknown_tokens"], 0);
    assert_eq!(scratch.json("generate run --prompt crè --length 2 --temperature 0")["text"], "me");
}
