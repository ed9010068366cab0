//! Damaged files get an error that names the field. With many `PROPTEST_CASES`, this is the fuzzer.

use std::path::Path;
use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use refrain::vectors::{Matching, Search, Vectors, evaluate};

use super::{binary, fixture, glove, royals, text, with_file};

/// Seeded, unless `PROPTEST_RNG_SEED` says otherwise.
pub fn config() -> ProptestConfig {
    let mut config = ProptestConfig { failure_persistence: None, ..ProptestConfig::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(0);
    }
    config
}

/// The binary ones come first.
static FILES: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| {
    let models = ["skipgram.bin", "hs.bin", "ova.bin", "softmax.ftz"].map(fixture);
    [&models[..], &[binary(&royals(), b""), text(&royals()), glove(&royals())]].concat()
});
const BINARY_FILES: usize = 5;

#[track_caller]
fn assert_refused(content: impl AsRef<[u8]>, reason: &str) {
    let message = with_file(content, |vectors| vectors.unwrap_err().to_string());
    assert!(message.contains(reason), "'{message}' does not say '{reason}'");
}

#[test]
fn an_absurd_fasttext_field_is_named() {
    let dense = fixture("skipgram.bin");
    let input = dense.len() - 2 * 16 - 1 - (411 + 11) * 5 * 4;
    let fields = [
        (4, "the version is"),
        (8, "dim is"),
        (28, "wordNgrams is"),
        (32, "loss is"),
        (36, "model is"),
        (40, "the row count of the input matrix is 411"),
        (48, "maxn is"),
        (64, "nlabels"),
        (68, "nwords is"),
        (88, "pruneidx_size is"),
        (input + 4, "the row count of the input matrix is"),
        (input + 8, "the column count of the input matrix is"),
    ];
    let with = |at: usize, value: &[u8]| [&dense[..at], value, &dense[at + value.len()..]].concat();
    fields.iter().for_each(|&(at, reason)| assert_refused(with(at, &i32::MAX.to_le_bytes()), reason));
    assert_refused(with(64, &i32::MAX.to_le_bytes().repeat(2)), "the dictionary, whose size is 2147483647");
    assert_refused(&dense[..input + 100], "ends within the input matrix");
    assert_refused(&dense[..dense.len() - 1], "ends within the output matrix");
}

#[test]
fn other_damage_is_named() {
    let cases: [(&[u8], &str); 14] = [
        (b"", "is empty"),
        (b"Once upon a time\n", "is not a vector file"),
        (b"PK\x03\x04", "zip"),
        (b"99999999999999 300\n", "word count is 99999999999999"),
        (b"2 -3\n", "dimension count is -3"),
        (b"2000000000 60000\na \0\0\0\0", "the 2000000000 words of 60000 dimensions"),
        (b"1 1\na \0\0\0\0b \0\0\0\0", "6 more bytes follow the 1 words"),
        (b"3 2\na 1 2\nb 3 4\n", "word count is 3, but 2 words follow"),
        (b"2 3\na 1 2\nb 3 4\n", "line 2 has 2 numbers"),
        (b"2 2\na 1,5 2,5\nb 3 4\n", "value 1 on line 2 is '1,5'"),
        (b"a 1 2\n\nb 3\n", "line 3 has 1 numbers"),
        (b"a 1 2\nb 3 4 5\n", "line 2 has 3 numbers"),
        (b"a 1 2\nb 3 x\n", "value 2 on line 2 is 'x'"),
        (b"a 1 2\rb 3 4\r", "carriage return"),
    ];
    cases.iter().for_each(|(content, reason)| assert_refused(content, reason));
}

#[test]
fn a_vector_that_is_not_finite_is_refused_and_is_nobodys_neighbour() {
    with_file("a 1 2\nb nan 1\nc 0 0\nd 1e99 1\ne -1 -2\n", |vectors| {
        let vectors = vectors.unwrap();
        assert!(vectors.get("b").unwrap_err().to_string().contains("'b' are not all finite"));
        let neighbours = Search::direct(&vectors).similar("a", 9).unwrap();
        assert_eq!(neighbours.iter().map(|it| &it.word).collect::<Vec<_>>(), ["e"]);
    });
}

/// Uses a file in every way. Errors are fine, but what succeeds must make sense.
fn exercise(vectors: &Vectors) {
    let direct = Search::direct(vectors);
    let indexed = Search::indexed(vectors, Path::new("unused"), &mut |_| ()).unwrap();
    for word in vectors.words().take(2).chain([&b"unseen"[..], b"", b"\x80\xff"]) {
        if let Ok(Some(vector)) = vectors.get(word) {
            assert!(vector.len() == vectors.dimensions() && vector.iter().all(|value| value.is_finite()));
        }
        assert_eq!(direct.similar(word, 3).ok(), indexed.similar(word, 3).ok());
    }
    assert!(vectors.sentence("the cat unseen").unwrap_or_default().iter().all(|value| value.is_finite()));
    assert!(vectors.classify("the cat unseen", 3).unwrap_or_default().iter().all(|it| it.probability >= 0.0));
}

/// Where, how many bytes go, and what comes in their place.
fn edits() -> impl Strategy<Value = (Index, usize, usize, Vec<u8>)> {
    let numbers = select(vec![0, 1, 2, 3, 5, 11, 255, 256, 65_536, -1, i32::MAX.into(), i32::MIN.into(), i64::MAX]);
    let bytes = prop_oneof![
        prop::collection::vec(any::<u8>(), 0..4),
        (numbers, select(vec![1, 4, 8])).prop_map(|(number, size): (i64, _)| number.to_le_bytes()[..size].to_vec()),
        select(vec![" ", "\n", "\r", "0", "-", "e99", "nan", "99999999999"]).prop_map(Vec::from),
    ];
    // Most edits keep the length, and many fall on the headers.
    let reach = select(vec![100, 500, usize::MAX, usize::MAX]);
    (any::<Index>(), reach, bytes, 0..24_usize)
        .prop_map(|(at, reach, bytes, removed)| (at, reach, if removed < 4 { removed } else { bytes.len() }, bytes))
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn a_binary_file_that_is_cut_short_is_refused(file in 0..BINARY_FILES, length: Index) {
        let file = &FILES[file];
        prop_assert!(with_file(&file[..length.index(file.len())], |vectors| vectors.is_err()));
    }

    #[test]
    fn no_edit_causes_a_panic(file in 0..FILES.len(), edits in prop::collection::vec(edits(), 1..4)) {
        let mut file = FILES[file].clone();
        for (at, reach, removed, bytes) in edits {
            let at = at.index(file.len().min(reach));
            file.splice(at..file.len().min(at + removed), bytes);
        }
        with_file(&file, |vectors| vectors.iter().for_each(exercise));
    }

    #[test]
    fn no_list_causes_a_panic(list in "((man|king|woman|QUEEN|café|1|-2.5|nan|:|#|\")[ \t,;\r\n]{1,2}){0,24}") {
        let scores = with_file(glove(&royals()), |vectors| evaluate(&vectors.unwrap(), &list, Matching::default()));
        let shown = format!("{:?}", scores.ok());
prop_assert!(!shown.contains("NaN"));
    }
}
