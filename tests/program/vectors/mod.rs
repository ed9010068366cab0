//! Word vectors: reading, searching, scoring and training.

mod commands;
mod damage;
mod formats;
mod references;
mod search;
mod training;

use std::fs;
use std::path::{Path, PathBuf};

use refrain::Result;
use refrain::vectors::Vectors;

type Table = Vec<(Vec<u8>, Vec<f32>)>;

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/vectors")
}

fn fixture(name: &str) -> Vec<u8> {
    fs::read(fixtures().join(name)).unwrap()
}

/// Runs `check` on a file with this content.
fn with_file<T>(content: impl AsRef<[u8]>, check: impl FnOnce(Result<Vectors>) -> T) -> T {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, content).unwrap();
    check(Vectors::open(&file))
}

fn header(table: &Table) -> Vec<u8> {
    format!("{} {}\n", table.len(), table[0].1.len()).into()
}

fn glove(table: &Table) -> Vec<u8> {
    let numbers = |vector: &[f32]| vector.iter().map(|value| format!(" {value:?}")).collect::<String>();
    table.iter().flat_map(|(word, vector)| [word, numbers(vector).as_bytes(), b"\n"].concat()).collect()
}

fn text(table: &Table) -> Vec<u8> {
    [header(table), glove(table)].concat()
}

fn binary(table: &Table, record_end: &[u8]) -> Vec<u8> {
    let floats = |vector: &[f32]| vector.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>();
    let records = table.iter().flat_map(|(word, vector)| [word, &b" "[..], &floats(vector), record_end].concat());
    header(table).into_iter().chain(records).collect()
}

fn royals() -> Table {
    let rows = [
        ("man", [1.0, 0.0, 0.0]),
        ("king", [1.0, 0.0, 1.0]),
        ("woman", [0.0, 1.0, 0.0]),
        ("Queen", [0.0, 2.0, 2.0]),
        ("café", [-1.0, -0.5, 0.25]),
    ];
    rows.map(|(word, vector)| (word.into(), vector.into())).into()
}
