//! Batched evaluation against the same model read one token at a time.

use refrain::data::Predict;
use refrain::experiment::Recipe;
use refrain::models::{Continuation, LanguageModel, LanguageSettings, Sampler, Sampling};
use refrain::text::Vocabulary;
use refrain::{Cell, Device};

use crate::scratch::{TINY, prose};

fn model(cell: Cell, predict: Predict, tokens: usize) -> LanguageModel {
    let settings =
        LanguageSettings { cell, predict, dense: 5, ..Recipe::load("char-lm").unwrap().with(&TINY).unwrap().model };
    LanguageModel::new(&Device::cpu().unwrap(), &settings, tokens, 1).unwrap()
}

fn loss(logits: &[f32], target: u32) -> f64 {
    logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln() - f64::from(logits[target as usize])
}

#[test]
fn streams_score_as_one_unbroken_reading() {
    for cell in [Cell::Lstm, Cell::Gru] {
        let model = model(cell, Predict::Every, 9);
        let mut reading = Continuation::new(&model, &[1]).unwrap();
        let mut sampler = Sampler::new(Sampling { temperature: 1.0, ..Default::default() }, 0).unwrap();
        let (mut tokens, mut expected) = (Vec::new(), 0.0);
        for _ in 0..4500 {
            let logits = reading.logits().to_vec();
            tokens.push(reading.advance(&mut sampler).unwrap());
            expected += loss(&logits, *tokens.last().unwrap());
        }
        let totals = model.evaluate(&tokens, 1).unwrap();
        assert_eq!(totals.targets, 4500);
        // Of the sum: one token scored twice, or one stream without its warm-up, is more than this.
        approx::assert_abs_diff_eq!(totals.loss, expected, epsilon = 0.01);

        let prompted = Continuation::new(&model, &[&[1], &tokens[..]].concat()).unwrap();
        approx::assert_abs_diff_eq!(prompted.logits(), reading.logits(), epsilon = 1e-4);
    }
}

#[test]
fn the_classic_form_scores_each_token_from_its_own_window() {
    let vocabulary = Vocabulary::fit(&prose(5));
    let read = [vec![vocabulary.start()], vocabulary.encode(&prose(5))].concat();
    let model = model(Cell::Lstm, Predict::Last, vocabulary.size());
    let context = model.settings().context;
    let alone =
        |at: usize| loss(Continuation::new(&model, &read[at.saturating_sub(context)..at]).unwrap().logits(), read[at]);
    let totals = model.evaluate(&read[1..], read[0]).unwrap();
    approx::assert_abs_diff_eq!(totals.loss, (1..read.len()).map(alone).sum::<f64>(), epsilon = 1e-3);
}
