//! A classifier for other programs.

use serde_json::{Value, json};

use super::Portable;
use super::layers::Layers;
use super::onnx::{Attribute, Element, Graph};
use crate::backend::Device;
use crate::error::Result;
use crate::experiment::{AnyRecipe, Classifier, Run};
use crate::models::classifier::{Features, MOST_PIECES, NetworkShape};
use crate::models::{Pooling, WordSettings};
use crate::nn::Snapshot;

pub(super) fn portable(run: &Run<AnyRecipe>, device: &Device) -> Result<Portable> {
    let Classifier { card, network, linear, .. } = Classifier::load(run, Some(device), None)?;
    let mut weights = network.as_ref().map_or(Ok(Snapshot::new()), |(_, network)| network.parameters.snapshot())?;
    // A frozen table only repeats the vector file, unless it came from another run that tuned it.
    let shape = network.as_ref().map(|(_, network)| network.shape.clone());
    let repeats_file =
        shape.as_ref().is_some_and(|shape| matches!(shape.file, Some((_, false)))) && run.manifest.init.is_none();
    let table = weights.remove("table").filter(|_| !repeats_file);
    weights.extend(table.map(|table| ("table.weight".into(), table)));
    let (classes, linear_ngrams) = (card.labels.len(), linear.as_ref().map(|(features, _)| ngrams(features)));
    if let Some((features, linear)) = linear {
        weights.insert("linear.weight".into(), (vec![features.len(), classes], linear.weights.to_vec()));
        weights.insert("linear.bias".into(), (vec![classes], linear.bias));
    }
    // Each path's share of the mixture goes into its last layer.
    for (layer, factor) in ["linear.", "output."].into_iter().zip(weights.remove("mixture").unwrap_or_default().1) {
        let own = weights.iter_mut().filter(|(name, _)| name.starts_with(layer));
        own.flat_map(|(_, (_, values))| values).for_each(|value| *value *= factor);
    }
    let card = json!({
        "labels": Vec::from_iter(card.labels.names()),
        "cleaning": card.cleaner,
        "table": network.filter(|_| !repeats_file).map(|(encoder, _)| ngrams(&encoder.rows)),
        "most_pieces": MOST_PIECES,
        "linear": linear_ngrams,
        "vector_dimensions": card.vectors.map(|file| file.dimensions),
    });
    Ok(Portable { weights, card, build: Box::new(move |layers| build(layers, shape.as_ref(), classes)) })
}

/// The hashes are in hexadecimal, as many readers of JSON would round them.
fn ngrams(features: &Features) -> Value {
    let hashes = Vec::from_iter(features.hashes.iter().map(|hash| format!("{hash:016x}")));
    json!({"settings": features.settings, "hashes": hashes, "idf": *features.rarities})
}

fn build(model: &mut Layers, network: Option<&NetworkShape>, classes: usize) {
    let mut paths = Vec::from_iter(network.map(|shape| network_logits(model, shape)));
    if model.has("linear.weight") {
        let sums = model.bags("linear.weight", "linear_", "batch linear_ngrams");
        paths.push(model.add_bias("linear", sums));
    }
    let logits = sum(&mut model.graph, &paths);
    let probabilities = model.graph.apply("Softmax", &[&logits], []);
    model.graph.output("probabilities", &probabilities, &format!("batch {classes}"));
}

fn network_logits(model: &mut Layers, shape: &NetworkShape) -> String {
    let mut x = match &shape.words {
        Some(words) => read_words(model, shape, words),
        None => model.bags("table.weight", "", "batch ngrams"),
    };
    for name in (0..shape.settings.dense_widths().len()).map(|index| format!("dense.{index}")) {
        let sums = model.dense(&name, x);
        let normalized = model.batch_norm(&format!("{name}.norm"), sums);
        // ONNX's operators have the variants' names.
        x = model.graph.apply(&format!("{:?}", shape.settings.activation), &[&normalized], []);
    }
    let normalized = model.batch_norm("norm", x);
    model.dense("output", normalized)
}

/// One vector a text.
fn read_words(model: &mut Layers, shape: &NetworkShape, words: &WordSettings) -> String {
    let steps = if words.pooling == Pooling::Flatten { words.max_tokens.to_string() } else { "steps".into() };
    let own = model.has("table.weight").then(|| model.bags("table.weight", "", &format!("{steps} batch pieces")));
    let embedded =
        shape.file.map(|(width, _)| model.graph.input("embedded", Element::Float, &format!("{steps} batch {width}")));
    let mut x = sum(&mut model.graph, &Vec::from_iter(own.into_iter().chain(embedded)));
    let lengths = model.graph.input("lengths", Element::Int32, "batch");
    let Some(cell) = shape.settings.cell else { return pool(&mut model.graph, words.pooling, [&x, &x, &lengths]) };
    for layer in 0..shape.settings.layers {
        let (mut output, state) = model.recurrent(&format!("layers.{layer}.rnn"), cell, [&x, &lengths], &[]);
        if layer + 1 == shape.settings.layers {
            output = pool(&mut model.graph, words.pooling, [&output, &state[0], &lengths]);
        }
        x = model.layer_norm(&format!("layers.{layer}.norm"), output);
    }
    x
}

fn pool(graph: &mut Graph, pooling: Pooling, [x, state, lengths]: [&str; 3]) -> String {
    match pooling {
        Pooling::Last | Pooling::Flatten => {
            let stacked = if pooling == Pooling::Last { state } else { x };
            let by_row = graph.apply("Transpose", &[stacked], [Attribute::ints("perm", &[1, 0, 2])]);
            graph.apply("Flatten", &[&by_row], [])
        }
        Pooling::Max => {
            let largest =
                graph.apply("ReduceMax", &[x], [Attribute::ints("axes", &[0]), Attribute::int("keepdims", 0)]);
            graph.apply("Relu", &[&largest], [])
        }
        Pooling::Mean => {
            let (total, one) = (graph.along("ReduceSum", x, &[0]), graph.floats("one", &[1, 1], &[1.0]));
            let counts = graph.apply("Cast", &[lengths], [Attribute::int("to", Element::Float as i64)]);
            let counts = graph.along("Unsqueeze", &counts, &[1]);
            let divisors = graph.apply("Max", &[&counts, &one], []);
            graph.apply("Div", &[&total, &divisors], [])
        }
    }
}

fn sum(graph: &mut Graph, values: &[String]) -> String {
    values.iter().cloned().reduce(|a, b| graph.apply("Add", &[&a, &b], [])).expect("a model has some input")
}
