//! Neighbours are exact, with and without an index.

use std::fs;

use refrain::Rng;
use refrain::vectors::{Search, Vectors};

use super::{Table, binary, with_file};
use crate::scratch::Scratch;

/// Every third row is so close to the first that 8 bits cannot rank them.
fn crowded(words: usize, width: usize) -> Table {
    let mut rng = Rng::new(5);
    let first: Vec<f32> = (0..width).map(|_| rng.normal()).collect();
    let mut vector = |spread: f32| first.iter().map(|value| value + rng.symmetric(spread)).collect();
    (0..words).map(|row| (format!("w{row}").into(), vector(if row % 3 == 0 { 0.05 } else { 20.0 }))).collect()
}

#[test]
fn neighbours_are_those_of_a_plain_search_on_any_number_of_threads() {
    let table = crowded(1000, 37);
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>();
    let cosine = |a: &[f32], b: &[f32]| dot(a, b) / (dot(a, a) * dot(b, b)).sqrt();
    with_file(binary(&table, b"\n"), |vectors| {
        let vectors = vectors.unwrap();
        let indexed = Search::indexed(&vectors, "unused".as_ref(), &mut |_| ()).unwrap();
        for (query, count, threads) in [(0, 10, 1), (3, 1, 3), (1, 50, 2), (2, usize::MAX, 5), (4, 0, 1)] {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            let found = pool.install(|| indexed.similar(&table[query].0, count)).unwrap();
            assert_eq!(found, Search::direct(&vectors).similar(&table[query].0, count).unwrap());

            let others = (0..table.len()).filter(|&row| row != query);
            let mut best: Vec<_> = others.map(|row| cosine(&table[row].1, &table[query].1)).collect();
            best.sort_by(|a, b| b.total_cmp(a));
            assert_eq!(found.len(), count.min(best.len()));
            for (found, best) in found.iter().zip(best) {
                assert!((cosine(&table[found.row].1, &table[query].1) - best).abs() < 1e-6);
                assert!((f64::from(found.similarity) - best).abs() < 1e-6);
            }
        }
        assert_eq!(indexed.nearest(&table[7].1, 1).unwrap()[0].word, "w7");
    });
}

#[test]
fn a_large_index_is_cached_until_its_file_changes() {
    let (scratch, mut table) = (Scratch::new(), crowded(257, 1 << 16));
    let builds_an_index = || {
        let (vectors, mut built) = (Vectors::open(scratch.path("large.bin")).unwrap(), false);
        let search = Search::indexed(&vectors, &scratch.path(".cache/indexes"), &mut |_| built = true).unwrap();
        assert_eq!(search.similar("w256", 3).unwrap(), Search::direct(&vectors).similar("w256", 3).unwrap());
        built
    };
    scratch.write("large.bin", binary(&table, b""));
    assert!(builds_an_index() && !builds_an_index());
    table[100].1 = table[256].1.clone();
    scratch.write("large.bin", binary(&table, b""));
    assert!(builds_an_index());

    let cached: Vec<_> = fs::read_dir(scratch.path(".cache/indexes")).unwrap().collect();
    assert_eq!(cached.len(), 1);
    fs::remove_dir_all(scratch.path(".cache")).unwrap();
    scratch.write(".cache", "a file, so there can be no folder");
    let printed = scratch.ok("vectors similar large.bin w256 --top 1");
    assert!(printed.out.ends_with("w100\n") && printed.err.contains("without an index"));
}
