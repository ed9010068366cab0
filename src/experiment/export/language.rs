//! A language model for other programs.

use serde_json::json;

use super::Portable;
use super::layers::Layers;
use super::onnx::{Attribute, Element};
use crate::backend::Device;
use crate::error::Result;
use crate::experiment::Run;
use crate::models::LanguageSettings;
use crate::ops::Cell;

pub(super) fn portable(run: &Run, device: &Device) -> Result<Portable> {
    let (trained, settings) = (run.language_model(device)?, run.recipe().model.clone());
    let tokens = trained.vocabulary().size();
    Ok(Portable {
        weights: trained.model().untied_weights()?,
        card: json!({"vocabulary": trained.vocabulary()}),
        build: Box::new(move |layers| build(layers, &settings, tokens)),
    })
}

fn build(model: &mut Layers, &LanguageSettings { cell, layers, hidden, dense, .. }: &LanguageSettings, tokens: usize) {
    let (ids, table) = (model.graph.input("ids", Element::Int64, "steps batch"), model.weight("embedding.weight"));
    let (parts, shape) =
        (if cell == Cell::Lstm { &["h", "c"][..] } else { &["h"] }, format!("{layers} batch {hidden}"));
    let split = |part| {
        let whole = model.graph.input(&format!("{part}0"), Element::Float, &shape);
        model.graph.apply_for(layers, "Split", &[&whole], [])
    };
    // By part, then layer.
    let mut states: Vec<Vec<String>> = parts.iter().map(split).collect();

    let mut x = model.graph.apply("Gather", &[&table, &ids], []);
    for layer in 0..layers {
        let first = Vec::from_iter(states.iter().map(|part| part[layer].clone()));
        let (output, last) = model.recurrent(&format!("layers.{layer}.rnn"), cell, [&x, ""], &first);
        states.iter_mut().zip(last).for_each(|(part, last)| part[layer] = last);
        x = model.layer_norm(&format!("layers.{layer}.norm"), output);
    }
    if dense > 0 {
        let sums = model.dense("dense", x);
        x = model.graph.apply("Relu", &[&sums], []);
    }
    let logits = ["projection", "output"].into_iter().fold(x, |x, name| model.dense(name, x));

    let graph = &mut model.graph;
    let probabilities = graph.apply("Softmax", &[&logits], []);
    graph.output("probabilities", &probabilities, &format!("steps batch {tokens}"));
    for (part, by_layer) in parts.iter().zip(states) {
        let whole =
            graph.apply("Concat", &Vec::from_iter(by_layer.iter().map(String::as_str)), [Attribute::int("axis", 0)]);
        graph.output(&format!("{part}_n"), &whole, &shape);
    }
}
