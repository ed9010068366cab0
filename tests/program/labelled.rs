//! Labelled text gives the same rows however it was saved, or a message that names the cause.

use std::io::Write;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use refrain::data::{Columns, Labels, ReadEvent, Source};
use refrain::experiment::read_rows;
use refrain::text::{Cleaner, Cleaning};

use crate::scratch::Scratch;

const ROWS: [(&str, &str); 6] = [
    ("Très bon, déjà vu", "pos"),
    ("He said \"no\"; twice", "neg"),
    ("A fine crème brûlée", "pos"),
    ("Late and broken", "neg"),
    ("Would buy again", "pos"),
    ("Not worth it", "neg"),
];

pub fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() }
}

pub fn gzip(content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    packer.write_all(content.as_ref()).unwrap();
    packer.finish().unwrap()
}

pub fn quote(text: &str) -> String {
    format!("\"{}\"", text.replace('"', "\"\""))
}

/// `head`, and then `row` for each of [`ROWS`], with `TEXT`, `QUOTED`, `JSON`, `LABEL` and `NUMBER` filled in.
fn file(head: &str, row: &str) -> String {
    let fill = |(number, (text, label)): (usize, &(&str, &str))| {
        let row = row.replace("LABEL", label).replace("NUMBER", &number.to_string()).replace("QUOTED", &quote(text));
        row.replace("JSON", &serde_json::to_string(text).unwrap()).replace("TEXT", text)
    };
    head.to_owned() + &ROWS.iter().enumerate().map(fill).collect::<String>()
}

fn columns(text: &str, label: &str) -> Columns {
    Columns { text: Some(text.into()), label: Some(label.into()), names: None }
}

/// The rows as `text=label` and all that was said, or the error.
fn read(scratch: &Scratch, name: &str, columns: &Columns) -> Result<(Vec<String>, String), String> {
    let (labels, mut said) = (Labels::from_iter(["pos", "neg"]), String::new());
    let listen = &mut |event: ReadEvent| said += &format!("{event:?}\n");
    let rows =
        read_rows(&Source::Path(scratch.path(name)), columns, None, &labels, listen).map_err(|e| e.to_string())?;
    let row = |(text, &class): (&str, &u32)| format!("{text}={}", labels.name(class as usize));
    Ok((rows.texts.iter().zip(&rows.classes).map(row).collect(), said))
}

fn read_file(name: &str, content: impl AsRef<[u8]>, columns: &Columns) -> Result<(Vec<String>, String), String> {
    let scratch = Scratch::new();
    scratch.write(name, content);
    read(&scratch, name, columns)
}

fn expected() -> Vec<String> {
    ROWS.iter().map(|(text, label)| format!("{text}={label}")).collect()
}

#[test]
fn every_layout_gives_the_same_rows() {
    let layouts = [
        ("a.csv", "text,label\n", "QUOTED,LABEL\n"),
        ("a.csv", " Label ;TEXT;;\r\n", " LABEL ;QUOTED;;\r\n;;;\r\n\r\n"),
        ("a.csv", "sep=;\rtext;label\r", "QUOTED;LABEL\r"),
        ("a.csv", "Export of May,,\n\nby,Ann,\nid,review,sentiment\n", "NUMBER,QUOTED,LABEL\n"),
        ("a.csv", "review,label,rating,file\n", "QUOTED,LABEL,7,NUMBER.txt\n"),
        ("a.csv", "tweet_id|airline_sentiment|full_text\n", "NUMBER|LABEL|TEXT\n"),
        ("a.csv", ",Kommentar,Klasse\n", "NUMBER,QUOTED,LABEL\n"),
        ("a.csv", "", "\u{feff}text,label\nQUOTED,LABEL\n"),
        ("a.csv", "", "QUOTED,LABEL\n"),
        ("a.tsv", "", "LABEL\tTEXT\n"),
        ("a.txt", "", "TEXT\tLABEL\n"),
        ("download", "text,label\n", "QUOTED,LABEL\n"),
        ("a.jsonl", "\n", "{\"id\": NUMBER, \"label\": \"LABEL\", \"text\": JSON}\r\n"),
        ("a.txt", "", "{\"a\": JSON, \"b\": [\"LABEL\"]}\n"),
        ("a.txt", "", "__label__LABEL TEXT\n\n"),
        ("a.txt", "", "TEXT\t__label__LABEL\n"),
    ];
    for (name, head, row) in layouts {
        let rows = read_file(name, file(head, row).trim_end_matches('\n'), &Columns::default());
        assert_eq!(rows.map(|(rows, _)| rows), Ok(expected()), "{head}{row}");
    }
}

#[test]
fn every_encoding_gives_the_same_rows() {
    let text = file("text,label\n", "QUOTED,LABEL\n").replacen("pos", "POS", 1);
    let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [utf16, encoding_rs::WINDOWS_1252.encode(&text).0.into(), gzip(format!("\u{feff}{text}"))] {
        assert_eq!(read_file("a.csv.gz", bytes, &Columns::default()).unwrap().0, expected());
    }
}

#[test]
fn columns_are_chosen_by_name_or_number() {
    let table = file("Title,Story,Mood,Shop\n", "in brief,QUOTED,LABEL,north\n");
    let refusal = read_file("a.csv", &table, &Columns::default()).unwrap_err();
    assert!(refusal.contains("--label-column") && refusal.ends_with("'Title', 'Story', 'Mood', 'Shop'"), "{refusal}");
    for chosen in [columns("story", "MOOD"), columns("2", "3")] {
        assert_eq!(read_file("a.csv", &table, &chosen).unwrap().0, expected());
    }
    for (chosen, reason) in [(columns("5", "3"), "no column '5'"), (columns("Mood", "3"), "in one column")] {
        assert!(read_file("a.csv", &table, &chosen).unwrap_err().contains(reason));
    }
}

#[test]
fn no_row_is_lost_in_silence() {
    let (rows, said) = read_file("a.csv", "My title\ntext,label\n,pos\n\"a\n\nb\",neg\n", &Columns::default()).unwrap();
    assert_eq!(rows, ["=pos", "a\n\nb=neg"]);
    assert!(said.contains("line 1 of") && said.contains("My title"), "{said}");
    for (name, separator) in [("a.tsv", "\t"), ("a.csv", ",")] {
        let stray_quotes = "text,label\n\"one,pos\n\"two\" words,neg\nthree,pos\n".replace(',', separator);
        assert_eq!(
            read_file(name, stray_quotes, &Columns::default()).unwrap().0,
            ["\"one=pos", "\"two\" words=neg", "three=pos"]
        );
    }
    let paired_quotes = "text\tlabel\n\"one\tpos\n12\"\tneg\n";
    assert_eq!(read_file("a.tsv", paired_quotes, &Columns::default()).unwrap().0, ["\"one=pos", "12\"=neg"]);
}

#[test]
fn a_bad_file_names_its_cause() {
    let cases = [
        ("a.csv", "text,label\n\"a\nb\",pos\nyes, it is,pos\n", "line 4 of FILE has 3 cells, not 2"),
        ("a.csv", "text,label\nfine,pos\n\"cut off", "line 3 of FILE has 1 cell, not 2"),
        ("a.csv", "text,label\nfine,pos\nplain, \n", "line 3 of FILE has no label"),
        (
            "a.csv",
            "text,label\nfine,pos\nso so,meh\n",
            "line 3 of FILE has the label 'meh', which the training rows lack",
        ),
        ("a.csv", "text,label\n", "FILE has no rows"),
        ("a.csv", "text,label\n,pos\n,neg\n", "every text of FILE is empty"),
        ("a.csv", "text\nfine\n", "FILE has only one column"),
        ("a.csv", &file("id,text\n", "NUMBER,QUOTED\n"), "FILE has no obvious column of labels"),
        ("a.jsonl", "{\"text\": \"a\", \"label\": \"pos\"}\n{\"text\": \"b\"}", "line 2 of FILE has no key 'label'"),
        ("a.jsonl", "{\"text\": \"a\", \"label\": [1, 2]}", "line 1 of FILE has a list"),
        ("a.json", "[{\"text\": \"a\"}]", "line 1 of FILE is not JSON Lines"),
        ("a.txt", "__label__pos __label__neg both", "line 1 of FILE has the labels 'pos', 'neg'"),
        ("a.txt", "Just some prose,\nwith no labels.", "FILE has no labels"),
        ("a.tar.gz", "", "FILE is an archive; unpack it"),
        ("a.xlsx", "", "FILE is not a text file; save it as CSV"),
    ];
    for (name, content, reason) in cases {
        let scratch = Scratch::new();
        scratch.write(name, content);
        let refusal = read(&scratch, name, &Columns::default()).unwrap_err();
        assert!(refusal.replace(scratch.path(name).to_str().unwrap(), "FILE").starts_with(reason), "{refusal}");
    }
}

#[test]
fn a_folder_has_a_file_or_a_folder_for_each_class() {
    let scratch = Scratch::new();
    scratch.write("files/neg.txt.gz", gzip("bad\r\n\r\nworse, still\r\n"));
    scratch.write("files/POS.txt", "good");
    scratch.write("files/README.md", "About these");
    let (rows, said) = read(&scratch, "files", &Columns::default()).unwrap();
    assert_eq!(rows, ["good=pos", "bad=neg", "worse, still=neg"]);
    assert!(said.contains("README.md is in no class") && said.contains("blank lines"), "{said}");

    for (name, content) in [("neg/1.txt", "two\nlines"), ("neg/deep/2", ""), ("pos/3.png", "\0"), ("pos/4", "good")] {
        scratch.write(&format!("folders/{name}"), content);
    }
    let (rows, said) = read(&scratch, "folders", &Columns::default()).unwrap();
    assert_eq!(rows, ["two\nlines=neg", "=neg", "good=pos"]);
    assert!(said.contains("3.png is binary"), "{said}");

    ["tables/rows.csv", "split/train.csv", "split/test.csv"].iter().for_each(|name| scratch.write(name, "text,label"));
    assert!(read(&scratch, "tables", &Columns::default()).unwrap_err().ends_with("pass one of 'rows.csv'"));
    assert!(read(&scratch, "split", &Columns::default()).unwrap_err().contains("pass one of them"));
}

#[test]
fn labels_have_a_stable_order_and_one_spelling() {
    let names = |values: &[&str]| Labels::from_iter(values.iter().copied()).names().collect::<Vec<_>>().join(" ");
    assert_eq!(names(&["10", "2", "-1", "2.0", "2.5"]), "-1 2 2.5 10");
    assert_eq!(names(&["b", " Été", "A", "e\u{301}té ", "a"]), "A b Été");
}

#[test]
fn a_class_takes_its_commonest_spelling() {
    let scratch = Scratch::new();
    for (slip, usual) in [("GLAD", "glad"), ("ｇｌａｄ", "glad"), ("glad", "Glad"), ("1.0", "1"), ("１", "1")] {
        scratch.write("slip.csv", format!("text,label\njoy,{slip}\nfun,{usual}\nbliss,{usual}\ntears,sad\nwoe,sad\n"));
        assert_eq!(scratch.json("explore slip.csv")["classes"][0], serde_json::json!({"name": usual, "count": 3}));
    }
}

#[test]
fn a_table_of_replacements_is_read_as_people_save_it() {
    let (scratch, mut tokens) = (Scratch::new(), String::new());
    let cleaner = |table: &str| {
        scratch.write("own.csv", table);
        Cleaner::new(&Cleaning { replacements: scratch.path("own.csv").display().to_string(), ..Cleaning::default() })
    };
    for table in [
        "gr8,very good\nb/c,as",
        "\u{feff}From;To\r\n\r\nGR8;very good\r\nb/c; as\r\n",
        "gr8 very good\nb/c as",
        "Ours\nnote,to,from\nx,very good,gr8\n,as,b/c",
    ] {
        tokens.clear();
        cleaner(table).unwrap().clean("gr8 b/c from", &mut tokens);
        assert_eq!(tokens, "very good as from");
    }
    assert!(cleaner("a,b\nnew york,ny\n").unwrap_err().to_string().contains("line 2 of"));
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn any_quoted_text_comes_back(texts in prop::collection::vec("[a-cé,;\"\r\n |]{1,12}", 1..20), separator in "[,;\t]") {
        let rows = texts.iter().map(|text| format!("{}{separator}pos\r\n", quote(text)));
        let table = format!("text{separator}label\r\n{}", rows.collect::<String>());
        let expected: Vec<_> = texts.iter().map(|text| format!("{text}=pos")).collect();
        prop_assert_eq!(read_file("a.csv", table, &Columns::default()).unwrap().0, expected);
    }

    #[test]
    fn no_file_causes_a_panic(content in "(text|label|pos|é|a b|sep=|__label__|\\{\\}|[,;\t\"\r\n\n \u{feff}]){0,30}", name in "a\\.(csv|txt)") {
        read_file(&name, &content, &Columns::default()).ok();
        read_file(&name, &content, &columns("2", "1")).ok();
    }
}
