//! Every format is told from its content, and gives back what was written.

use proptest::prelude::*;
use refrain::vectors::{Format, Found};

use super::{Table, binary, fixture, glove, royals, text, with_file};

#[track_caller]
fn assert_holds(content: impl AsRef<[u8]>, format: Format, table: &Table) {
    with_file(content, |vectors| {
        let vectors = vectors.unwrap();
        let read: Table = vectors.words().map(|word| (word.into(), vectors.get(word).unwrap().unwrap())).collect();
        assert_eq!((vectors.info().format, &read), (format, table));
    });
}

fn tables() -> impl Strategy<Value = Table> {
    let word = || prop::collection::vec(prop_oneof![b'!'..=b'~', 0x80..=0xee_u8], 1..6);
    let rows = move |width| prop::collection::btree_map(word(), prop::collection::vec(-9.0..9.0_f32, width), 2..8);
    (3..40_usize).prop_flat_map(rows).prop_map(Vec::from_iter)
}

proptest! {
    #![proptest_config(super::damage::config())]

    #[test]
    fn any_table_survives_each_format(table in tables()) {
        assert_holds(glove(&table), Format::Glove, &table);
        assert_holds(text(&table), Format::Word2vecText, &table);
        assert_holds(binary(&table, b""), Format::Word2vecBinary, &table);
        assert_holds(binary(&table, b"\n"), Format::Word2vecBinary, &table);
    }
}

#[test]
fn text_is_read_as_editors_save_it() {
    for (plain, format) in [(text(&royals()), Format::Word2vecText), (glove(&royals()), Format::Glove)] {
        let plain = String::from_utf8(plain).unwrap();
        let forms = [
            plain.replace('\n', " \r\n"),
            plain.replace(' ', "\t"),
            plain.replace(' ', "   ").replace('\n', "\n\n "),
            plain.replace("0.25", "+2.5E-1").trim_end().to_owned(),
            format!("\u{feff}\n{plain}\n"),
        ];
        forms.iter().for_each(|form| assert_holds(form, format, &royals()));
    }
}

#[test]
fn a_word_may_have_spaces_or_be_empty() {
    let table = [("the", 1.0), (". . .", 2.0), ("", 3.0), ("1 a", 4.0)]
        .map(|(word, value)| (word.into(), vec![value; 2]))
        .into();
    assert_holds(glove(&table), Format::Glove, &table);
}

#[test]
fn of_a_repeated_word_the_first_counts() {
    with_file("a 1 2\nb 3 4\na 5 6\n", |vectors| {
        let (vectors, mut row) = (vectors.unwrap(), [9.0; 2]);
        assert_eq!((vectors.len(), vectors.get("a").unwrap()), (3, Some(vec![1.0, 2.0])));
        assert_eq!((vectors.read("c", &mut row).unwrap(), row), (Found::Nothing, [0.0; 2]));
        assert!(vectors.read("a", &mut [0.0; 3]).is_err());
    });
}

#[test]
fn older_fasttext_layouts_give_the_same_vectors() {
    let newest = fixture("skipgram.bin");
    let [input_bytes, output_bytes] = [411, 11].map(|rows| 16 + rows * 5 * 4);
    let output = newest.len() - output_bytes;
    let input = output - 1 - input_bytes;
    let version_11 = [&newest[..4], &[11], &newest[5..]].concat();
    let unpruned_as_zero = [&newest[..84], &[0; 8], &newest[92..]].concat();
    // No magic number, version, pruning or quantization flags.
    let oldest = [&newest[8..84], &newest[92..input - 1], &newest[input..output - 1], &newest[output..]].concat();
    let read = |content: &[u8]| {
        with_file(content, |vectors| ["café", "кот"].map(|word| vectors.as_ref().unwrap().get(word).unwrap().unwrap()))
    };
    for older in [version_11, unpruned_as_zero, oldest] {
        assert_eq!(read(&older), read(&newest));
    }
}

#[test]
fn classifiers_had_no_subwords_in_version_11() {
    let mut file = fixture("hs.bin");
    assert!(with_file(&file, |vectors| vectors.unwrap().get("catfish").unwrap().is_some()));
    file[4] = 11;
    assert!(with_file(&file, |vectors| vectors.unwrap().get("catfish").unwrap().is_none()));
}

#[test]
fn the_fingerprint_follows_the_content() {
    let fingerprint = |content| with_file(content, |vectors| vectors.unwrap().fingerprint());
    assert_eq!(fingerprint("a 1 2\n"), fingerprint("a 1 2\n"));
    assert_ne!(fingerprint("a 1 2\n"), fingerprint("a 1 3\n"));
}
