//! `refrain explore` and `refrain bench clean`.

use serde_json::json;

use crate::scratch::{FAILURE, Scratch, WRONG_CALL, number};

/// 60 rows of class 0, of which 50 hold U+FE0F; 39 of class 1; and a copy of the first row in class 1.
fn tweets() -> Scratch {
    let row = |row: usize| format!("so w{row}{},{}\n", if row < 50 { " \u{fe0f}" } else { "" }, usize::from(row >= 60));
    let scratch = Scratch::new();
    scratch.write("tweets.csv", format!("TEXT,Label\n{}SO w0,1\n", (0..99).map(row).collect::<String>()));
    scratch.write("names.csv", ",emoticons,number\r\n7,❤,0\r\n8,<😂>,1\r\n9,unused,2\r\n");
    scratch
}

#[test]
fn labelled_text_is_counted() {
    let scratch = tweets();
    scratch.write("words.vec", "2 2\nso 1 0\nother 0 1\n");
    let found = scratch.json("explore tweets.csv --labels names.csv --vectors words.vec");
    let expected = json!({
        "rows": 100,
        "classes": [{"name": "❤", "count": 60}, {"name": "<😂>", "count": 40}],
        "majority_baseline": 0.6,
        "distinct_texts": 100,
        "duplicate_rows": 1,
        "conflicting_texts": 1,
        "tokens": {"total": 250, "min": 2, "median": 2, "mean": 2.5, "p95": 3, "max": 3},
        "giveaways": [{"token": "\u{fe0f}", "label": "❤", "rows": 50, "rows_with_label": 50}],
    });
    expected.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(&found[key], value, "{key}"));
    assert_eq!([&found["vocabulary"]["distinct"], &found["vocabulary"]["once"]], [101, 98]);
    assert_eq!([&found["coverage"]["tokens"], &found["coverage"]["distinct"]], [0.4, 1.0 / 101.0]);
}

#[test]
fn plots_hold_labels_as_text_and_replace_nothing() {
    let (scratch, command) = (tweets(), "explore tweets.csv --labels names.csv --out plots");
    assert!(scratch.ok(command).out.contains("U+FE0F  in 50 rows,  100.0% of them ❤"));
    let classes = String::from_utf8(scratch.read("plots/classes.svg")).unwrap();
    assert!(classes.contains('❤') && classes.contains("&lt;😂&gt;"));
    assert_eq!(scratch.path("plots").read_dir().unwrap().count(), 5);
    scratch.refuses(command, WRONG_CALL, "plots is not empty");
}

#[test]
fn plain_text_has_characters_and_words() {
    let scratch = tweets();
    scratch.write("book.txt", "\u{feff}to be, or\r\n\r\nnot to bé\r\n");
    let found = scratch.json("explore book.txt");
    let counts =
        ["/rows", "/blank_rows", "/characters/total", "/alphabet/distinct", "/tokens/total", "/vocabulary/distinct"];
    assert_eq!(counts.map(|key| number(found.pointer(key).unwrap())), [3.0, 1.0, 21.0, 10.0, 6.0, 5.0]);
    assert!(found.get("classes").is_none());
    assert_eq!(scratch.json("explore tweets.csv --plain")["rows"], 101);
}

#[test]
fn slips_in_labels_and_names_are_pointed_out() {
    let scratch = tweets();
    scratch.replace("tweets.csv", "SO w0,1", "Total,40");
    assert!(scratch.ok("explore tweets.csv").err.contains("the label '40', which may be a slip; see line 101 of"));
    scratch.refuses("explore tweets.csv --labels names.csv", FAILURE, "names.csv has no name for '40'");
    scratch.write("names.csv", "0 a\n1 a\n40 b\n");
    scratch.refuses("explore tweets.csv --labels names.csv", FAILURE, "gives the name 'a' to two labels");
}

#[test]
fn cleaning_can_be_timed() {
    let timing = tweets().json("bench clean --data tweets.csv --seconds 0.01");
    assert!(timing["texts"] == 100 && number(&timing["every_step"]["texts_per_second"]) > 0.0);
}
