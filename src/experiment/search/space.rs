//! The values that a search tries, and the trials that follow from them.

use std::collections::HashSet;
use std::str::FromStr;

use toml::Value;

use crate::error::{Error, Result};
use crate::experiment::keys::Keys;
use crate::experiment::shelf::{self, INPUTS, LINEAR_PATH, ROWS, TOKENS};
use crate::rng::{self, Rng};

const MOST_TRIALS: usize = 10_000;
/// A small space runs out of new combinations; this many draws a trial find all that matter.
const DRAWS_PER_TRIAL: usize = 100;

/// One key of a search with its values. It parses from `KEY=A,B,C`, `KEY=LOW..HIGH` or `KEY=log:LOW..HIGH`.
#[derive(Clone, Debug)]
pub struct Axis {
    pub(super) key: String,
    values: Values,
}

#[derive(Clone, Debug)]
enum Values {
    List(Vec<String>),
    Range { ends: [f64; 2], is_logarithmic: bool },
}

impl FromStr for Axis {
    type Err = Error;

    fn from_str(typed: &str) -> Result<Self> {
        let refuse = |problem: &str| Err(Error::Usage(format!("'{typed}' {problem}")));
        let Some((key, values)) = typed.split_once('=').map(|(key, values)| (key.trim(), values.trim())) else {
            return refuse("is not KEY=A,B,C or KEY=LOW..HIGH");
        };
        let (range, is_logarithmic) = values.strip_prefix("log:").map_or((values, false), |range| (range, true));
        let number = |text: &str| text.trim().parse::<f64>().ok().filter(|number| number.is_finite());
        let values = match range.split_once("..").and_then(|(low, high)| number(low).zip(number(high))) {
            Some((low, high)) if low >= high => return refuse("needs its lower end first"),
            Some((low, _)) if is_logarithmic && low <= 0.0 => return refuse("must start above 0 to be logarithmic"),
            Some(ends) => Values::Range { ends: ends.into(), is_logarithmic },
            None if values.is_empty() => return refuse("has no values"),
            None => Values::List(values.split(',').map(|value| value.trim().to_owned()).collect()),
        };
        Ok(Self { key: key.into(), values })
    }
}

impl Axis {
    fn draw(&self, base: &Keys, rng: &mut Rng) -> String {
        let (&[low, high], &is_logarithmic) = match &self.values {
            Values::List(values) => return values[rng.below(values.len())].clone(),
            Values::Range { ends, is_logarithmic } => (ends, is_logarithmic),
        };
        let is_whole = matches!(base.get(&self.key), Some(Value::Integer(_)));
        let (share, end) = (f64::from(rng.uniform()), if is_whole { high + 1.0 } else { high });
        let value = if is_logarithmic { low * (end / low).powf(share) } else { low + share * (end - low) };
        // Few digits keep a table readable, and a narrow range needs more of them.
        let digits = 2 + (high.abs().max(low.abs()) / (high - low)).log10().round().max(0.0) as usize;
        let rounded = if is_whole { value.floor() } else { format!("{value:.digits$e}").parse().unwrap_or(value) };
        rounded.clamp(low, high).to_string()
    }
}

/// The assignments of each trial: the whole grid, or `count` different random ones.
/// Trials that can share their prepared data follow each other.
pub(super) fn trials(axes: &[Axis], count: Option<usize>, base: &Keys) -> Result<Vec<Vec<String>>> {
    if axes.is_empty() {
        return Err(Error::Usage("a search needs at least one --over KEY=A,B,C".into()));
    }
    if let Some(at) = (1..axes.len()).find(|&at| axes[..at].iter().any(|other| other.key == axes[at].key)) {
        return Err(Error::Usage(format!("--over names {} twice; list its values together", axes[at].key)));
    }
    let mut trials = match count {
        None => grid(axes)?,
        Some(count @ 1..=MOST_TRIALS) => {
            let seed = base.get("train.seed").and_then(Value::as_integer).unwrap_or_default();
            let (mut rng, mut seen) = (Rng::new(seed as u64).fork(rng::label("search")), HashSet::new());
            let draw =
                |_| Vec::from_iter(axes.iter().map(|axis| format!("{}={}", axis.key, axis.draw(base, &mut rng))));
            (0..count * DRAWS_PER_TRIAL).map(draw).filter(|trial| seen.insert(trial.clone())).take(count).collect()
        }
        Some(count) => return Err(Error::Usage(format!("--trials is {count}, but must be from 1 to {MOST_TRIALS}"))),
    };
    trials.sort_by_cached_key(|trial| {
        [ROWS, INPUTS, LINEAR_PATH, TOKENS].map(|stage| {
            Vec::from_iter(trial.iter().filter(|assignment| shelf::is_among(assignment, &[stage])).cloned())
        })
    });
    Ok(trials)
}

fn grid(axes: &[Axis]) -> Result<Vec<Vec<String>>> {
    axes.iter().try_fold(vec![Vec::new()], |trials: Vec<Vec<String>>, Axis { key, values }| match values {
        Values::Range { .. } => Err(Error::Usage(format!("the range of {key} needs --trials N, for a random search"))),
        Values::List(values) if trials.len() * values.len() > MOST_TRIALS => {
            Err(Error::Usage(format!("the grid has more than {MOST_TRIALS} trials; draw some with --trials N")))
        }
        Values::List(values) => {
            let longer = |trial: &[String], value| [trial, &[format!("{key}={value}")]].concat();
            Ok(trials.iter().flat_map(|trial| values.iter().map(move |value| longer(trial, value))).collect())
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::experiment::AnyRecipe;

    fn plan(axes: &[&str], count: Option<usize>) -> Vec<String> {
        let axes: Vec<Axis> = axes.iter().map(|axis| axis.parse().unwrap()).collect();
        let trials = trials(&axes, count, &AnyRecipe::load("classify").unwrap().keys()).unwrap();
        trials.iter().map(|trial| trial.join(" ")).collect()
    }

    #[test]
    fn a_grid_changes_the_data_as_seldom_as_it_can() {
        let expected = ["x=1 text.y=a", "x=2 text.y=a", "x=1 text.y=b", "x=2 text.y=b"];
        assert_eq!(plan(&["x=1, 2", "text.y=a,b"], None), expected);
    }

    #[test]
    fn random_trials_differ_and_cover_their_ranges() {
        let mut whole = plan(&["model.layers=1..3"], Some(50));
        whole.sort();
        assert_eq!(whole, ["model.layers=1", "model.layers=2", "model.layers=3"]);

        let rates = plan(&["train.learning_rate=log:1e-5..0.1"], Some(400));
        let rates: Vec<f64> = rates.iter().map(|trial| trial.split_once('=').unwrap().1.parse().unwrap()).collect();
        assert!(rates.len() == 400 && rates.iter().all(|rate| (1e-5..=0.1).contains(rate)));
        assert!((160..240).contains(&rates.iter().filter(|&&rate| rate < 1e-3).count()));
    }
}
