//! Classifiers on a file of word vectors.

use safetensors::SafeTensors;

use super::{FILLERS, probabilities, scratch, small};
use crate::scratch::{FAILURE, Scratch, WRONG_CALL};

/// `sobs` is not in the training texts, but has the vector of `tears`.
fn with_vectors() -> Scratch {
    let (scratch, fillers) = (scratch(), FILLERS.map(|word| format!("{word} 0 0 0.25\n")).concat());
    scratch.write("words.txt", fillers + "joy 4 0 0\n🎉 4 0 0\ntears 0 4 0\nsobs 0 4 0\nfury -4 -4 0\n");
    scratch
}

fn table(scratch: &Scratch, run: &str) -> Vec<f32> {
    let weights = scratch.read(&format!("{run}/weights.safetensors"));
    bytemuck::pod_collect_to_vec(SafeTensors::deserialize(&weights).unwrap().tensor("table").unwrap().data())
}

#[test]
fn a_run_holds_its_own_words_frozen_or_tuned() {
    let scratch = with_vectors();
    scratch.ok(&small("emoji", "--vectors words.txt --out frozen --set balance.method=smote"));
    scratch.ok(&small("emoji", "--vectors words.txt --out tuned --set vectors.tune=true"));
    let [frozen, tuned] = ["frozen", "tuned"].map(|run| table(&scratch, run));
    assert_eq!((frozen.len(), frozen.iter().map(|value| value.abs()).sum()), (13 * 3, 21.75));
    assert!(frozen.iter().zip(&tuned).all(|(a, b)| a != b && (a - b).abs() < 1.0));
}

#[test]
fn new_words_come_from_the_file_wherever_it_is_now() {
    let scratch = with_vectors();
    scratch.ok(&small("embedding-mlp", "--vectors words.txt --out run"));
    let known = probabilities(&scratch, "run tears");
    assert!(known[0][2] > 0.5 && probabilities(&scratch, "run sobs") == known);

    std::fs::rename(scratch.path("words.txt"), scratch.path("moved.txt")).unwrap();
    assert_eq!(probabilities(&scratch, "run tears"), known);
    scratch.refuses("predict run sobs", FAILURE, "words.txt");
    assert_eq!(probabilities(&scratch, "run sobs --vectors moved.txt"), known);
    scratch.ok("train embedding-mlp --out run --resume --set train.epochs=4 --vectors moved.txt --device cpu");

    scratch.replace("moved.txt", "sobs 0 4", "sobs 4 0");
    scratch.refuses("predict run sobs", FAILURE, "moved.txt has other content; point to it with --vectors");
    scratch.refuses(
        "train embedding-mlp --out run --resume --set train.epochs=5",
        WRONG_CALL,
        "point to them with --vectors",
    );
}
