//! Files that other programs wrote, against what those programs answer for them.

use std::fs;
use std::path::Path;

use refrain::vectors::{Found, Search, Vectors};
use serde::Deserialize;

const TOLERANCE: f32 = 1e-5;
const SHARED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../shared/data/vectors");

#[derive(Deserialize)]
struct Expected {
    dim: usize,
    n_words: usize,
    words: Vec<Word>,
    #[serde(default)]
    sentences: Vec<Sentence>,
}

#[derive(Deserialize)]
struct Word {
    word: String,
    in_vocab: bool,
    vector: Vec<f32>,
    nearest: Option<Vec<(String, f32)>>,
}

#[derive(Deserialize)]
struct Sentence {
    text: String,
    vector: Vec<f32>,
    predictions: Option<Vec<(String, f32)>>,
}

fn is_close(ours: &[f32], theirs: &[f32], tolerance: f32) -> bool {
    ours.len() == theirs.len() && ours.iter().zip(theirs).all(|(a, b)| (a - b).abs() <= tolerance)
}

/// Names with equal scores may come in either order, so `ours` lists more.
fn ranks_alike(ours: &[(String, f32)], theirs: &[(String, f32)]) -> bool {
    theirs.iter().enumerate().all(|(place, (name, score))| {
        let own = ours.iter().find(|(other, _)| other == name);
        own.is_some_and(|own| is_close(&[own.1, ours[place].1], &[*score; 2], TOLERANCE))
    })
}

fn check(vectors: &Vectors, expected: Expected) {
    let file = vectors.path().display();
    assert_eq!((vectors.dimensions(), vectors.len()), (expected.dim, expected.n_words), "{file}");
    for Word { word, in_vocab, vector, nearest } in expected.words {
        let mut ours = vec![f32::NAN; expected.dim];
        assert_eq!(vectors.read(&word, &mut ours).unwrap() == Found::Word, in_vocab, "{file}: {word}");
        assert!(is_close(&ours, &vector, TOLERANCE), "{file}: {word} is {ours:?}, not {vector:?}");
        if let Some(nearest) = nearest {
            let search = Search::indexed(vectors, Path::new("unused"), &mut |_| ()).unwrap();
            let ours: Vec<_> =
                search.similar(&word, 8).unwrap().into_iter().map(|it| (it.word, it.similarity)).collect();
            assert!(ranks_alike(&ours, &nearest), "{file}: {word} is near {ours:?}, not {nearest:?}");
        }
    }
    for Sentence { text, vector, predictions } in expected.sentences {
        assert!(is_close(&vectors.sentence(&text).unwrap(), &vector, TOLERANCE), "{file}: {text}");
        if let Some(predictions) = predictions {
            let ours: Vec<_> =
                vectors.classify(&text, 8).unwrap().into_iter().map(|it| (it.label, it.probability)).collect();
            assert!(ranks_alike(&ours, &predictions), "{file}: {text} is {ours:?}, not {predictions:?}");
        }
    }
}

/// Opens every vector file in `folder`, and returns how many had a `FILE.expected.json` to match.
fn check_folder(folder: &Path) -> usize {
    let files = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files = files.filter(|path| path.extension().is_some_and(|ending| ending != "json" && ending != "py"));
    let matched = files.filter_map(|path| {
        let vectors = Vectors::open(&path).unwrap();
        assert!(vectors.words().enumerate().all(|(row, word)| vectors.find(word) == Some(row)));
        let expected = fs::read(path.with_added_extension("expected.json")).ok()?;
        check(&vectors, serde_json::from_slice(&expected).unwrap());
        Some(())
    });
    matched.count()
}

#[test]
fn fasttexts_own_models_give_its_own_answers() {
    assert_eq!(check_folder(&super::fixtures()), 4);
}

#[test]
#[ignore = "needs ../shared/data/vectors"]
fn published_files_give_their_expected_answers() {
    assert!(check_folder(Path::new(SHARED)) >= 10);
    for name in ["crime-and-punishment", "lee_fasttext"] {
        let [model, text] = ["bin", "vec"].map(|ending| Vectors::open(format!("{SHARED}/{name}.{ending}")).unwrap());
        for word in text.words() {
            let [composed, printed] = [&model, &text].map(|file| file.get(word).unwrap().unwrap());
            // The text has five digits.
            assert!(is_close(&composed, &printed, 1e-4), "{name}: {}", word.escape_ascii());
        }
    }
}
