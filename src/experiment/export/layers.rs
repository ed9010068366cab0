//! refrain's layers as ONNX operators.

use super::onnx::{Attribute, Element, Graph};
use crate::nn::{NORM_EPSILON, Snapshot};
use crate::ops::Cell;

/// A graph that is being built from a state dict. A layer that the weights lack changes nothing.
pub(super) struct Layers<'a> {
    pub graph: Graph,
    weights: &'a Snapshot,
}

impl<'a> Layers<'a> {
    pub fn new(weights: &'a Snapshot) -> Self {
        Self { graph: Graph::default(), weights }
    }

    pub fn has(&self, name: &str) -> bool {
        self.weights.contains_key(name)
    }

    pub fn weight(&mut self, name: &str) -> String {
        let (shape, values) = &self.weights[name];
        self.graph.floats(name, shape, values)
    }

    /// The layer may be a bias alone.
    pub fn dense(&mut self, name: &str, mut x: String) -> String {
        if self.has(&format!("{name}.weight")) {
            let weight = self.weight(&format!("{name}.weight"));
            let transposed = self.graph.apply("Transpose", &[&weight], []);
            x = self.graph.apply("MatMul", &[&x, &transposed], []);
        }
        self.add_bias(name, x)
    }

    pub fn add_bias(&mut self, name: &str, x: String) -> String {
        self.with_weights("Add", x, name, &["bias"], vec![])
    }

    pub fn layer_norm(&mut self, name: &str, x: String) -> String {
        let epsilon = Attribute::float("epsilon", NORM_EPSILON);
        self.with_weights("LayerNormalization", x, name, &["weight", "bias"], vec![epsilon])
    }

    pub fn batch_norm(&mut self, name: &str, x: String) -> String {
        let (parts, epsilon) =
            (["weight", "bias", "running_mean", "running_var"], Attribute::float("epsilon", NORM_EPSILON));
        self.with_weights("BatchNormalization", x, name, &parts, vec![epsilon])
    }

    /// Adds the inputs `PREFIXids` and `PREFIXweights` of this `shape`, and sums rows of `table` over its last axis.
    pub fn bags(&mut self, table: &str, prefix: &str, shape: &str) -> String {
        let (table, graph) = (self.weight(table), &mut self.graph);
        let ids = graph.input(&format!("{prefix}ids"), Element::Int64, shape);
        let weights = graph.input(&format!("{prefix}weights"), Element::Float, shape);
        let (rows, weights) = (graph.apply("Gather", &[&table, &ids], []), graph.along("Unsqueeze", &weights, &[-1]));
        let weighted = graph.apply("Mul", &[&rows, &weights], []);
        graph.along("ReduceSum", &weighted, &[-2])
    }

    /// The output `[steps, batch, directions * hidden]`, and the last state's parts. `lengths` may be empty.
    pub fn recurrent(
        &mut self,
        name: &str,
        cell: Cell,
        [x, lengths]: [&str; 2],
        state: &[String],
    ) -> (String, Vec<String>) {
        // Where ONNX's gates, i o f c and z r h, stand in PyTorch's order.
        let (operator, gates, outputs): (_, &[usize], _) = match cell {
            Cell::Lstm => ("LSTM", &[0, 3, 1, 2], 3),
            Cell::Gru => ("GRU", &[1, 0, 2], 2),
        };
        let suffixes = &["", "_reverse"][..1 + usize::from(self.has(&format!("{name}.weight_ih_l0_reverse")))];
        let weights = self.weights;
        let mut stack = |letter: &str, parts: &[&str]| {
            let tensor = |suffix: &str, part: &str| &weights[&format!("{name}.{part}_l0{suffix}")];
            let mut stacked = Vec::new();
            for (_, values) in suffixes.iter().flat_map(|suffix| parts.iter().map(|part| tensor(suffix, part))) {
                let size = values.len() / gates.len();
                gates.iter().for_each(|gate| stacked.extend_from_slice(&values[gate * size..][..size]));
            }
            let shape = &tensor("", parts[0]).0;
            self.graph.floats(
                &format!("{name}.{letter}"),
                &[&[suffixes.len(), parts.len() * shape[0]], &shape[1..]].concat(),
                &stacked,
            )
        };
        let [w, r, b] = [stack("W", &["weight_ih"]), stack("R", &["weight_hh"]), stack("B", &["bias_ih", "bias_hh"])];
        let mut attributes = vec![
            Attribute::int("hidden_size", weights[&format!("{name}.weight_hh_l0")].0[1] as i64),
            Attribute::text("direction", if suffixes.len() == 2 { "bidirectional" } else { "forward" }),
        ];
        attributes.extend((cell == Cell::Gru).then(|| Attribute::int("linear_before_reset", 1)));
        let inputs = Vec::from_iter([x, &w, &r, &b, lengths].into_iter().chain(state.iter().map(String::as_str)));
        let mut outputs = self.graph.apply_for(outputs, operator, &inputs, attributes);
        let by_row = self.graph.apply("Transpose", &[&outputs.remove(0)], [Attribute::ints("perm", &[0, 2, 1, 3])]);
        (self.graph.along("Reshape", &by_row, &[0, 0, -1]), outputs)
    }

    fn with_weights(
        &mut self,
        operator: &str,
        x: String,
        name: &str,
        parts: &[&str],
        attributes: Vec<Attribute>,
    ) -> String {
        if !self.has(&format!("{name}.{}", parts[0])) {
            return x;
        }
        let inputs =
            Vec::from_iter([x].into_iter().chain(parts.iter().map(|part| self.weight(&format!("{name}.{part}")))));
        self.graph.apply(operator, &Vec::from_iter(inputs.iter().map(String::as_str)), attributes)
    }
}
