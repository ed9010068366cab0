//! Splitting labelled text.

use std::collections::HashSet;

use proptest::prelude::*;
use refrain::data::{Columns, Duplicates, LabelledSplit, Parts, ReadEvent, Rows, Source};
use refrain::experiment::Dataset;
use refrain::text::Cleaning;
use refrain::{Error, Result};

use crate::labelled::seeded;
use crate::scratch::Scratch;

fn table(rows: impl IntoIterator<Item = (usize, usize)>) -> String {
    "text,label\n".to_owned()
        + &rows.into_iter().map(|(text, label)| format!("Row {text}!,{label}\n")).collect::<String>()
}

/// The data set, and all that was said. An empty name is a part that is not given.
fn read(scratch: &Scratch, names: [&str; 3], duplicates: Duplicates, seed: u64) -> Result<(Dataset, String)> {
    let [train, valid, test] = names.map(|name| (!name.is_empty()).then(|| Source::Path(scratch.path(name))));
    let (split, mut said) = (LabelledSplit { duplicates, ..Default::default() }, String::new());
    let (sources, settings) = (Parts { train, valid, test }, (&Cleaning::default(), &split, seed));
    let listen = &mut |event: ReadEvent| said += &format!("{event:?}\n");
    Ok((Dataset::read(&sources, &Columns::default(), None, settings, listen)?, said))
}

fn split(table: &str, duplicates: Duplicates, seed: u64) -> Result<Dataset> {
    let scratch = Scratch::new();
    scratch.write("a.csv", table);
    read(&scratch, ["a.csv", "", ""], duplicates, seed).map(|(dataset, _)| dataset)
}

fn shared_texts(one: &Rows, other: &Rows) -> usize {
    let texts: HashSet<&str> = one.texts.iter().collect();
    other.texts.iter().filter(|text| texts.contains(text)).count()
}

#[test]
fn parts_are_stratified_cleaned_and_seeded() {
    // Enough to be cleaned in several pieces.
    let table = table((0..20_000).map(|row| (row, usize::from(row % 10 < 3))));
    let parts = |seed| split(&table, Duplicates::Together, seed).unwrap().parts;
    let Parts { train, valid, test } = parts(0).map(|rows| rows.class_counts(2));
    assert_eq!([train, valid, test], [[11_200, 4800], [1400, 600], [1400, 600]]);
    let Rows { texts, classes } = parts(0).train;
    for (text, class) in texts.iter().zip(classes) {
        let row: u32 = text.strip_prefix("row ").unwrap().strip_suffix(" !").unwrap().parse().unwrap();
        assert_eq!(class, u32::from(row % 10 < 3));
    }
    assert!(parts(0) == parts(0) && parts(0) != parts(1));
}

#[test]
fn copies_are_judged_on_the_cleaned_text() {
    let rows = table((0..100).map(|row| (row, row % 2)));
    let doubled = rows.clone() + &rows["text,label\n".len()..].replace("Row", "<b>ROW</b>");
    let shared = |duplicates| split(&doubled, duplicates, 0).map(|set| shared_texts(&set.parts.train, &set.parts.test));
    assert_eq!(shared(Duplicates::Together).unwrap(), 0);
    assert!(shared(Duplicates::Split).unwrap() > 10);
}

#[test]
fn a_given_part_is_kept_whole_and_not_trained_on() {
    let scratch = Scratch::new();
    scratch.write("set/train.csv", table((0..110).map(|row| (row, row % 2))));
    scratch.write("set/test.csv", table((100..130).map(|row| (row, row % 2))));
    for names in [["set/train.csv", "", "set/test.csv"], ["set", "", ""]] {
        let (dataset, said) = read(&scratch, names, Duplicates::Together, 0).unwrap();
        assert_eq!(dataset.parts.map(Rows::len), Parts { train: 90, valid: 10, test: 30 });
        assert!(said.contains("also held out, 10 in all"), "{said}");
    }
    let (dataset, _) = read(&scratch, ["set", "", ""], Duplicates::Split, 0).unwrap();
    assert_eq!(dataset.parts.map(Rows::len), Parts { train: 99, valid: 11, test: 30 });
    let refusal = read(&scratch, ["set/test.csv", "set/test.csv", ""], Duplicates::Together, 0).unwrap_err();
    assert!(refusal.to_string().starts_with("every training text of the class '0' is also held out"));
}

#[test]
fn tiny_sets_are_split_or_refused() {
    let sizes = |rows: &[(usize, usize)]| {
        let dataset = split(&table(rows.iter().copied()), Duplicates::Together, 0);
        dataset.map(|dataset| dataset.parts.map(Rows::len)).map_err(|refusal| refusal.to_string())
    };
    assert_eq!(sizes(&[(0, 0), (1, 0), (2, 1), (3, 1)]), Ok(Parts { train: 2, valid: 1, test: 1 }));
    assert!(sizes(&[(0, 0), (1, 0), (2, 1)]).unwrap_err().contains("too few"));
    assert!(sizes(&[(0, 0), (1, 0), (2, 0)]).unwrap_err().contains("only the class '0'"));
    assert!(matches!(read(&Scratch::new(), [""; 3], Duplicates::Split, 0), Err(Error::Usage(_))));
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn no_row_is_lost_and_no_text_is_shared(rows in prop::collection::vec((0..60usize, 0..4usize), 30..200), seed: u64) {
        let Dataset { parts, labels, .. } = split(&table(rows.iter().copied()), Duplicates::Together, seed).unwrap();
        let Parts { train, valid, test } = &parts;
        prop_assert_eq!(train.len() + valid.len() + test.len(), rows.len());
        prop_assert_eq!(shared_texts(train, valid) + shared_texts(train, test) + shared_texts(valid, test), 0);
        prop_assert!(!valid.is_empty() && !test.is_empty() && !train.class_counts(labels.len()).contains(&0));
    }
}
