//! What each kind of classifier learns and predicts.

use approx::assert_abs_diff_eq;
use refrain::Rng;
use refrain::data::Texts;
use refrain::experiment::Classifier;
use serde_json::json;

use super::{probabilities, scratch, small};
use crate::scratch::{Scratch, WRONG_CALL, number};

/// In a new process and through the library; an empty text and one past `words.max_tokens` among them.
#[track_caller]
fn assert_texts_score_alike_in_any_batch(scratch: &Scratch, run: &str) {
    let long = "the day and tears ".repeat(30);
    let texts = ["it was JOY", "", "fury", &long, "unheard-of wörds", "a day 🎉 and a day and a day"];
    scratch.write("texts.txt", texts.join("\n") + "\n");
    let (together, classifier) = (probabilities(scratch, &format!("{run} --input texts.txt")), open(scratch, run));
    assert_eq!(together.len(), texts.len());
    for (text, together) in texts.into_iter().zip(together) {
        let alone = &classifier.predict(&Texts::from_iter([text])).unwrap()[0].probabilities;
        assert_abs_diff_eq!(alone.iter().map(|&p| f64::from(p)).collect::<Vec<_>>()[..], together[..], epsilon = 1e-5);
        assert_abs_diff_eq!(together.iter().sum::<f64>(), 1.0, epsilon = 1e-5);
    }
}

fn open(scratch: &Scratch, run: &str) -> Classifier {
    let device = refrain::DeviceOptions { choice: refrain::DeviceChoice::Cpu, ..Default::default() };
    Classifier::open(scratch.path(run), &device, None).unwrap()
}

#[test]
fn every_recipe_learns_and_its_run_gives_the_same_scores() {
    let scratch = scratch();
    for recipe in ["classify", "emoji", "naive-bayes", "bow-mlp", "embedding-mlp"] {
        let longer = if recipe == "naive-bayes" { "" } else { "--set train.epochs=8" };
        let (result, scores) = (
            scratch.json(&small(recipe, &format!("--out {recipe} {longer}"))),
            scratch.json(&format!("eval {recipe}")),
        );
        assert!(number(&result["test"]["accuracy"]) >= 0.85, "{recipe}: {result}");
        assert_eq!((&scores["confusion"], &scores["texts"]), (&result["test"]["confusion"], &20.into()));
        assert_abs_diff_eq!(number(&scores["loss"]), number(&result["test"]["loss"]), epsilon = 1e-5);
        assert!(scratch.ok(&format!("predict {recipe} Tears!")).out.starts_with("sad\t"), "{recipe}");
        assert_texts_score_alike_in_any_batch(&scratch, recipe);
    }
}

#[test]
fn every_form_of_network_learns_and_ignores_padding() {
    let forms = [
        ("classify", "words.pooling=last model.layers=2 model.dense=8 model.batch_norm=true balance.method=smote"),
        ("classify", "words.pooling=mean model.cell=lstm model.bidirectional=false model.batch_norm=true"),
        ("classify", "words.pooling=flatten model.recurrent_dropout=0.1 balance.method=undersample"),
        ("classify", "words.pooling=max words.max_characters=0 balance.method=weights"),
        ("embedding-mlp", "words.pooling=flatten model.activation=tanh optimizer.l2=1e-5 balance.method=oversample"),
        ("embedding-mlp", "words.pooling=max model.activation=sigmoid model.batch_norm=true"),
        ("bow-mlp", "features.weighting=binary model.layers=2 model.activation=tanh balance.method=smote"),
        ("bow-mlp", "features.weighting=count features.max_characters=3"),
    ];
    let scratch = scratch();
    for (index, (recipe, settings)) in forms.into_iter().enumerate() {
        let alone = if recipe == "classify" { "--set model.linear=false" } else { "" };
        let flags = format!("--out run{index} {alone} --set train.epochs=8 --set {}", settings.replace(' ', " --set "));
        let result = scratch.json(&small(recipe, &flags));
        assert!(number(&result["test"]["accuracy"]) >= 0.8, "{settings}: {result}");
        assert_eq!((&result["valid"]["texts"], &result["test"]["texts"]), (&20.into(), &20.into()));
        assert_texts_score_alike_in_any_batch(&scratch, &format!("run{index}"));
    }
}

#[test]
fn classify_learns_an_order_of_words_that_no_bag_shows() {
    let (scratch, mut rng) = (Scratch::new(), Rng::new(1));
    let row = |row: usize| {
        let [a, b, c, d] = [(); 4].map(|()| super::FILLERS[rng.below(8)]);
        let [first, second] = if row.is_multiple_of(2) { ["cat", "dog"] } else { ["dog", "cat"] };
        format!("{a} {first} {b} {c} {second} {d},{first}\n")
    };
    scratch.write("moods.csv", "text,label\n".to_owned() + &(0..600).map(row).collect::<String>());
    let [recurrent, bag] =
        ["classify", "naive-bayes"].map(|recipe| number(&scratch.json(&small(recipe, ""))["test"]["accuracy"]));
    assert!(recurrent >= 0.95 && bag <= 0.7, "{recurrent} against {bag}");
}

#[test]
fn naive_bayes_and_the_scores_match_a_calculation_on_paper() {
    let scratch = Scratch::new();
    scratch.write("moods.csv", "text,label\na a b,x\na c,x\nb c c,y\n");
    scratch.write("held.csv", "text,label\na,x\na a,x\nc c,x\nc c c,y\n");
    let flags = "--valid held.csv --test held.csv --set features.max_words=1 --set model.alpha=1 --out run";
    let scores = &scratch.json(&small("naive-bayes", flags))["test"];
    let (x, y) = (2.0 / 3.0 * (4.0 / 8.0) * (2.0f64 / 8.0).powi(2), 1.0 / 3.0 * (1.0 / 6.0) * (3.0f64 / 6.0).powi(2));
    scratch.write("text.txt", "c A new c\n");
    assert_abs_diff_eq!(probabilities(&scratch, "run --input text.txt")[0][0], x / (x + y), epsilon = 1e-6);

    assert_eq!(scores["confusion"], json!([[2, 1], [0, 1]]));
    let figures =
        [&scores["accuracy"], &scores["macro_f1"], &scores["majority_baseline"], &scores["classes"][1]["precision"]];
    assert_abs_diff_eq!(figures.map(number)[..], [0.75, (0.8 + 2.0 / 3.0) / 2.0, 0.75, 0.5][..], epsilon = 1e-12);
    assert!(scratch.ok("eval run --data held.csv").out.contains("1      1.000   0.667  0.800       3  2  1  x"));
}

#[test]
fn each_way_to_balance_gives_a_rare_class_its_say_and_touches_only_training() {
    // Texts with "maybe" are mostly of the common class, but all of the rare one's have it.
    let row = |row: usize| {
        format!(
            "{} n{row},{}\n",
            ["maybe", "no"][usize::from(row % 10 > 3)],
            ["usual", "rare"][usize::from(row.is_multiple_of(10))]
        )
    };
    let scratch = Scratch::new();
    scratch.write("moods.csv", "text,label\n".to_owned() + &(0..500).map(row).collect::<String>());
    let sizes = [("none", 400), ("weights", 400), ("oversample", 720), ("undersample", 80), ("smote", 720)];
    for (recipe, (method, examples)) in
        ["classify", "bow-mlp"].into_iter().flat_map(|recipe| sizes.map(|size| (recipe, size)))
    {
        let words_alone = "--set features.max_characters=0 --set features.max_words=1 --set features.min_count=2";
        let result = scratch.json(&small(recipe, &format!("{words_alone} --set balance.method={method}")));
        let (rare, expected) = (&result["test"]["classes"][0], if method == "none" { 0.0 } else { 1.0 });
        assert!((number(&rare["recall"]) - expected).abs() <= 0.4, "{recipe} with {method}: {rare}");
        assert_eq!((&rare["texts"], &result["steps"]), (&5.into(), &(3 * examples / 16).into()), "{method}");
    }
}

#[test]
fn threads_and_parts_change_a_sparse_table_only_by_rounding() {
    let scratch = scratch();
    let losses = [("1", 1), ("2", 1), ("3", 2)].map(|(threads, parts)| {
        let words =
            small("classify", &format!("--set model.linear=false --set train.epochs=1 --set train.accumulate={parts}"));
        number(&scratch.json(&words.replace("--threads 1", &format!("--threads {threads}")))["valid"]["loss"])
    });
    assert_abs_diff_eq!(losses[..], [losses[0]; 3][..], epsilon = 1e-4);
}

#[test]
fn what_has_no_meaning_for_a_model_is_refused() {
    let scratch = scratch();
    scratch.refuses("train classify", WRONG_CALL, "--data");
    scratch.refuses(&small("bow-mlp", "--set model.cell=gru"), WRONG_CALL, "unknown setting 'model.cell'");
    scratch.refuses(&small("bow-mlp", "--vectors x.vec"), WRONG_CALL, "unknown setting 'vectors.path'");
    scratch.refuses(&small("embedding-mlp", "--set words.pooling=last"), WRONG_CALL, "needs recurrent layers");
    scratch.refuses(&small("classify", "--set kind=bow-mlp"), WRONG_CALL, "kind cannot be changed");
    scratch.refuses("train naive-bayes --data moods.csv --device cuda", WRONG_CALL, "only on the CPU");
    scratch.refuses("train char-lm --data moods.csv --text-column text", WRONG_CALL, "only for classifiers");
    scratch.refuses(&small("classify", "--set words.min_count=999"), 1, "no word occurs in 999");
    scratch.write(
        "moods.csv",
        "text,label\n".to_owned() + &(0..6003).map(|row| format!("w{row},{}\n", row / 3)).collect::<String>(),
    );
    scratch.refuses(&small("naive-bayes", ""), 1, "2001 classes, and the limit is 2000");
    assert!(!scratch.path("runs").exists());
}
