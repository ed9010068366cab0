//! `refrain eval`.

use std::ffi::OsString;
use std::path::PathBuf;

use refrain::data::Source;
use refrain::experiment::{AnyScores, Scoring, evaluate};
use refrain::text::Encoding;
use refrain::{Job, Result};

use super::column_flags::ColumnFlags;
use super::flags::{DeviceFlags, JobFlags};
use super::output::{print, print_json};
use super::progress::TrainingDisplay;
use super::scores;

#[derive(clap::Args)]
pub struct Args {
    /// The run's folder
    run: PathBuf,
    /// Text or labelled text to score in full: a file, a folder or a URL [default: the run's test part]
    #[arg(long, value_name = "PATH")]
    data: Option<OsString>,
    /// The encoding of the text [default: detected]
    #[arg(long, value_name = "NAME")]
    encoding: Option<Encoding>,
    /// Where the classifier's vector file is now, if it has moved
    #[arg(long, value_name = "FILE")]
    vectors: Option<OsString>,
    /// Print the scores as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    columns: ColumnFlags,
    #[command(flatten)]
    device: DeviceFlags,
    #[command(flatten)]
    pub job: JobFlags,
}

pub fn run(args: &Args, job: &Job) -> Result<()> {
    args.device.threads.start_pool()?;
    let scoring = Scoring {
        run: args.run.clone(),
        data: args.data.clone().map(Source::from),
        encoding: args.encoding,
        columns: args.columns.columns(),
        vectors: args.vectors.clone().map(Source::from),
        device: args.device.options(),
        job: job.clone(),
    };
    let mut display = TrainingDisplay::default();
    match evaluate(&scoring, &mut |event| display.hear(event))? {
        None => Ok(()),
        Some(scores) if args.json => print_json(&scores),
        Some(AnyScores::Language(scores)) => print(scores::of_tokens(&scores)),
        Some(AnyScores::Classes(scores)) => {
            print(format_args!("{}\n\n{}", scores::of_classes(&scores), scores::by_class(&scores)))
        }
    }
}
