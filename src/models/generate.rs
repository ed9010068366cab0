//! Running a language model token by token.

use super::sampling::ensure_finite;
use super::{LanguageModel, Sampler};
use crate::backend::chain::Chain;
use crate::error::{Result, require};
use crate::nn::{Mode, TokenTables};
use crate::ops::State;
use crate::tensor::{Tensor, no_grad};
use crate::text::{Spacing, Vocabulary};
use crate::train::Objective;

/// A long prompt is read in pieces of this many tokens, which bounds its memory.
const PROMPT_STEPS: usize = 256;
/// About how many tokens a continuation reads, to judge whether token tables pay off.
const USUAL_LENGTH: usize = 4096;

/// A model part of the way through a text. Clones go on independently.
#[derive(Clone, Debug)]
pub struct Continuation<'a> {
    model: &'a LanguageModel,
    tables: Option<TokenTables>,
    states: Vec<State>,
    /// Takes over from `states` after the prompt.
    chain: Option<Box<dyn Chain>>,
    logits: Vec<f32>,
    /// For whoever spells out its words.
    pub(crate) spacing: Spacing,
}

impl<'a> Continuation<'a> {
    /// Reads `prompt`, which has at least one token.
    pub fn new(model: &'a LanguageModel, prompt: &[u32]) -> Result<Self> {
        let mut continuation = Self::for_batches(model, prompt)?;
        continuation.chain = model.chain(continuation.tables.as_ref(), &continuation.states)?;
        Ok(continuation)
    }

    /// One that can [read on](Self::read_all), also [together with others](Self::read_together). Alone it is slower.
    pub(crate) fn for_batches(model: &'a LanguageModel, prompt: &[u32]) -> Result<Self> {
        require!(!prompt.is_empty(), "generate", "the prompt needs at least a start token");
        let tables = no_grad(|| model.token_tables(USUAL_LENGTH, &Mode::Inference))?;
        let (states, logits, spacing) = Default::default();
        let mut continuation = Self { model, tables, states, chain: None, logits, spacing };
        continuation.read_all(prompt).map(|()| continuation)
    }

    pub(crate) fn read_all(&mut self, ids: &[u32]) -> Result<()> {
        ids.chunks(PROMPT_STEPS).try_for_each(|piece| self.read(piece))
    }

    /// Moves each of `rows`, which are of one model, past its own id in one batch.
    pub(crate) fn read_together(mut rows: Vec<&mut Self>, ids: &[u32]) -> Result<()> {
        let [first, _, ..] = &rows[..] else { return rows.pop().map_or(Ok(()), |only| only.read(ids)) };
        let join = |parts: Option<Vec<&Tensor>>| parts.map(|parts| Tensor::concat(&parts, 1)).transpose();
        let of_layer = |layer: usize| {
            let states = || rows.iter().map(|row| &row.states[layer]);
            let h = Tensor::concat(&Vec::from_iter(states().map(|state| &state.h)), 1)?;
            Ok(State { h, c: join(states().map(|state| state.c.as_ref()).collect())? })
        };
        let (model, mut states) = (first.model, (0..first.states.len()).map(of_layer).collect::<Result<_>>()?);
        let ids = Tensor::new(model.parameters().device(), &[1, ids.len()], ids)?;
        let logits = no_grad(|| model.next_logits(&ids, first.tables.as_ref(), &mut states))?.to_vec()?;
        for (at, (row, logits)) in rows.into_iter().zip(logits.chunks(model.tokens())).enumerate() {
            let own = |part: &Tensor| part.slice(1, at..at + 1);
            let own = |State { h, c }: &State| Ok(State { h: own(h)?, c: c.as_ref().map(own).transpose()? });
            row.states = states.iter().map(own).collect::<Result<_>>()?;
            row.logits.copy_from_slice(logits);
        }
        Ok(())
    }

    /// The logit of each id as the next token.
    pub fn logits(&self) -> &[f32] {
        &self.logits
    }

    /// The `count` likeliest ids to come next, with their probabilities. The unknown token has its share, unlisted.
    pub fn likeliest(&self, count: usize) -> Result<Vec<(u32, f64)>> {
        ensure_finite(&self.logits)?;
        let highest = self.logits.iter().copied().fold(f32::MIN, f32::max);
        let mut weights: Vec<_> =
            (0..).zip(self.logits.iter().map(|&logit| f64::from(logit - highest).exp())).collect();
        let total: f64 = weights.iter().map(|(_, weight)| weight).sum();
        weights.retain(|&(id, _)| id != Vocabulary::UNKNOWN);
        weights.sort_by(|a, b| b.1.total_cmp(&a.1));
        Ok(weights.into_iter().take(count).map(|(id, weight)| (id, weight / total)).collect())
    }

    /// Draws the next token and moves past it.
    pub fn advance(&mut self, sampler: &mut Sampler) -> Result<u32> {
        let id = sampler.draw(self.logits())?;
        match &mut self.chain {
            Some(chain) => chain.step(id, &mut self.logits)?,
            None => self.read(&[id])?,
        }
        Ok(id)
    }

    fn read(&mut self, ids: &[u32]) -> Result<()> {
        let ids = Tensor::new(self.model.parameters().device(), &[ids.len(), 1], ids)?;
        let (tables, states) = (self.tables.as_ref(), &mut self.states);
        self.logits = no_grad(|| self.model.next_logits(&ids, tables, states))?.to_vec()?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::Predict;
    use crate::models::{LanguageSettings, Sampling};
    use crate::{Cell, Device, DeviceOptions, InstructionSet};

    #[test]
    fn a_chain_follows_the_ops() {
        // 3,000 tokens are too many for token tables.
        for (cell, tokens, dense) in
            [(Cell::Lstm, 30, 0), (Cell::Gru, 30, 7), (Cell::Lstm, 3000, 7), (Cell::Gru, 3000, 0)]
        {
            for set in InstructionSet::available() {
                let device = Device::open(&DeviceOptions { simd: Some(set), ..Default::default() }).unwrap();
                let settings = LanguageSettings {
                    cell,
                    embedding: 5,
                    hidden: 19,
                    layers: 2,
                    dense,
                    context: 8,
                    predict: Predict::Every,
                    input_dropout: 0.5,
                    dropout: 0.5,
                    recurrent_dropout: 0.5,
                    mask_per_gate: true,
                    locked_dropout: true,
                    embedding_dropout: 0.5,
                    weight_drop: 0.5,
                    tied: false,
                    sparse_embedding: dense > 0,
                    candidates: 10,
                };
                let model = LanguageModel::new(&device, &settings, tokens, 1).unwrap();
                let mut chained = Continuation::new(&model, &[3, 1, 4]).unwrap();
                let mut plain = Continuation { chain: None, ..chained.clone() };
                assert!(chained.chain.is_some());
                let mut sampler = Sampler::new(Sampling::default(), 0).unwrap();
                for _ in 0..10 {
                    plain.read(&[chained.advance(&mut sampler).unwrap()]).unwrap();
                    assert_eq!(chained.logits(), plain.logits(), "{cell:?} with {set:?}");
                }
            }
        }
    }
}
