//! `refrain generate`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use refrain::experiment::{Run, TrainedLanguageModel};
use refrain::models::{Continuation, Sampler, Sampling};
use refrain::text::{Unit, Vocabulary};
use refrain::{DeviceChoice, Result};
use serde::Serialize;

use super::flags::{DeviceFlags, open_device_for};
use super::output::{note, print, print_json, print_part};

/// Characters are printed in pieces of this many, as a write costs as much as one of them.
const PIECE: usize = 64;
const MAX_LENGTH: i64 = 100_000_000;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    /// The run's folder
    run: PathBuf,
    /// The text to continue
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true, allow_hyphen_values = true)]
    prompt: String,
    /// How many tokens to add: characters or words
    #[arg(long, value_name = "N", default_value_t = 500, value_parser = clap::value_parser!(u32).range(..=MAX_LENGTH))]
    length: u32,
    /// One sample for each; lower is more cautious, and 0 always takes the likeliest token
    #[arg(long, value_name = "X[,X...]", value_delimiter = ',', default_values_t = [Sampling::default().temperature])]
    temperature: Vec<f64>,
    /// Draw only from the K likeliest tokens; 0 sets no limit
    #[arg(long, value_name = "K", default_value_t = Sampling::default().top_k)]
    top_k: usize,
    /// Draw only from the likeliest tokens that reach this probability together
    #[arg(long, value_name = "P", default_value_t = Sampling::default().top_p)]
    top_p: f64,
    /// Another seed gives other samples
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// List the N likeliest next tokens with their probabilities, in place of a sample
    #[arg(long, value_name = "N", conflicts_with_all = ["length", "temperature", "top_k", "top_p", "seed"])]
    next: Option<NonZeroUsize>,
    /// Print one line of JSON a sample or listed token, without the prompt
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceFlags,
}

#[derive(Serialize)]
struct Sample {
    temperature: f64,
    text: String,
}

#[derive(Serialize)]
struct Candidate<'a> {
    token: &'a str,
    probability: f64,
}

pub fn run(args: &Args) -> Result<()> {
    let sampler =
        |&temperature| Sampler::new(Sampling { temperature, top_k: args.top_k, top_p: args.top_p }, args.seed);
    let samplers = args.temperature.iter().map(sampler).collect::<Result<Vec<_>>>()?;
    let (run, mut options) = (Run::open(&args.run)?, args.device.options());
    // One token at a time, a CPU is done before a GPU has started.
    if options.choice == DeviceChoice::Auto {
        options.choice = DeviceChoice::Cpu;
    }
    let trained = run.language_model(&open_device_for(&run, options)?)?;
    let unknown = trained.encode(&args.prompt).into_iter().filter(|&id| id == Vocabulary::UNKNOWN).count();
    if unknown > 0 {
        note(match trained.vocabulary().unit() {
            Unit::Character => format!("warning: the model has never seen {unknown} of the prompt's characters"),
            _ => format!("warning: the model does not know {unknown} of the prompt's words"),
        });
    }

    let (prompted, length) = (trained.prompt(&args.prompt)?, args.length as usize);
    if let Some(count) = args.next {
        return prompted.likeliest(count.get())?.into_iter().try_for_each(|(id, probability)| {
            match (args.json, trained.vocabulary().token(id)) {
                (true, token) => print_json(&Candidate { token, probability }),
                (false, token) if token.trim().is_empty() => print(format_args!("{probability:.4}  {token:?}")),
                (false, token) => print(format_args!("{probability:.4}  {token}")),
            }
        });
    }
    for (index, (&temperature, mut sampler)) in args.temperature.iter().zip(samplers).enumerate() {
        if args.json {
            print_json(&Sample { temperature, text: trained.write(&mut prompted.clone(), &mut sampler, length)? })?;
            continue;
        }
        if args.temperature.len() > 1 {
            print(format_args!("{}--- temperature {temperature} ---", if index > 0 { "\n" } else { "" }))?;
        }
        print_part(&args.prompt)?;
        stream(&trained, prompted.clone(), sampler, length)?;
    }
    Ok(())
}

/// Prints `length` tokens as they are drawn, and a line break.
pub fn stream(
    trained: &TrainedLanguageModel,
    mut text: Continuation,
    mut sampler: Sampler,
    length: usize,
) -> Result<()> {
    let piece = if trained.vocabulary().unit() == Unit::Character { PIECE } else { 1 };
    for done in (0..length).step_by(piece) {
        print_part(&trained.write(&mut text, &mut sampler, piece.min(length - done))?)?;
    }
    print("")
}
