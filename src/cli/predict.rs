//! `refrain predict`.

use std::ffi::OsString;
use std::path::PathBuf;

use refrain::data::{Source, Texts};
use refrain::experiment::{Classifier, stream_texts};
use refrain::models::NamedPrediction;
use refrain::text::Encoding;
use refrain::{DeviceChoice, Result};
use serde::Serialize;

use super::flags::{DeviceFlags, explain_fallback};
use super::output::{on_one_line, print_part};
use super::progress::ReadingDisplay;

/// With less input than this, a CPU is done before a GPU has started.
const WORTH_A_GPU: u64 = 4 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// The run's folder
    run: PathBuf,
    /// The texts to label; put -- before them if one starts with - [default: read from standard input]
    texts: Vec<String>,
    /// A table, or plain text with one text a line; - is standard input
    #[arg(long, value_name = "FILE", conflicts_with = "texts")]
    input: Option<OsString>,
    /// The column of the texts: a name, or a number from 1 [default: the obvious one]
    #[arg(long, value_name = "COLUMN", conflicts_with = "texts")]
    text_column: Option<String>,
    /// The encoding of the input [default: detected]
    #[arg(long, value_name = "NAME", conflicts_with = "texts")]
    encoding: Option<Encoding>,
    /// Where the classifier's vector file is now, if it has moved
    #[arg(long, value_name = "FILE")]
    vectors: Option<OsString>,
    /// Print one line of JSON a text, with every label's probability
    #[arg(long)]
    json: bool,
    /// Add each text as the model reads it, cleaned and cut into tokens
    #[arg(long, requires = "json")]
    tokens: bool,
    #[command(flatten)]
    device: DeviceFlags,
}

#[derive(Serialize)]
struct Line<'a> {
    #[serde(flatten)]
    prediction: NamedPrediction<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tokens: Option<&'a str>,
}

pub fn run(args: &Args) -> Result<()> {
    args.device.threads.start_pool()?;
    let (input, mut options) =
        (args.input.clone().filter(|input| input != "-").map(Source::from), args.device.options());
    let is_large =
        matches!(&input, Some(Source::Path(path)) if path.metadata().is_ok_and(|file| file.len() >= WORTH_A_GPU));
    if options.choice == DeviceChoice::Auto && !is_large {
        options.choice = DeviceChoice::Cpu;
    }
    let classifier = Classifier::open(&args.run, &options, args.vectors.clone().map(Source::from))?;
    classifier.device().into_iter().for_each(explain_fallback);

    let labels = classifier.labels();
    let shown: Vec<String> = labels.names().map(on_one_line).collect();
    let mut label = |texts: &Texts| {
        let (mut lines, cleaned) = (String::new(), args.tokens.then(|| classifier.tokens(texts)));
        for (row, prediction) in classifier.predict(texts)?.iter().enumerate() {
            let (class, tokens) = (prediction.class as usize, cleaned.as_ref().map(|cleaned| cleaned.get(row)));
            lines += &match args.json {
                true => serde_json::to_string(&Line { prediction: prediction.named(labels), tokens })
                    .expect("a line is plain data"),
                false => format!("{}\t{:.4}", shown[class], prediction.probabilities[class]),
            };
            lines.push('\n');
        }
        print_part(&lines)
    };
    if !args.texts.is_empty() {
        return label(&args.texts.iter().map(String::as_str).collect());
    }
    let mut display = ReadingDisplay::default();
    stream_texts(
        input.as_ref(),
        args.text_column.as_deref(),
        args.encoding,
        &mut |event| display.hear(event),
        &mut label,
    )
}
