//! Joins the manual and the sources into the text that `refrain train` uses when it is given no data.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

/// In this order, so that the manual is in the training part.
const ROOTS: [&str; 4] = ["README.md", "docs", "kernels", "src"];
const EXTENSIONS: [&str; 4] = ["md", "cu", "cuh", "rs"];
/// Keeps that first run short however the project grows.
const MAX_BYTES: usize = 384 << 10;

fn main() -> io::Result<()> {
    let mut corpus = String::new();
    for root in ROOTS.map(Path::new).into_iter().filter(|root| root.exists()) {
        println!("cargo::rerun-if-changed={}", root.display());
        append(root, &mut corpus)?;
    }
    corpus.truncate(corpus.floor_char_boundary(MAX_BYTES));
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    fs::write(out.join("corpus.txt"), corpus)
}

fn append(path: &Path, corpus: &mut String) -> io::Result<()> {
    if path.is_dir() {
        let mut entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        entries.sort();
        return entries.iter().try_for_each(|entry| append(entry, corpus));
    }
    if path.is_file() && EXTENSIONS.iter().any(|&wanted| path.extension().is_some_and(|own| own == wanted)) {
        corpus.push_str(&String::from_utf8_lossy(&fs::read(path)?));
        corpus.push('\n');
    }
    Ok(())
}
