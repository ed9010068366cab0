//! `refrain explore`.

use std::ffi::OsString;
use std::path::PathBuf;

use indicatif::HumanCount;
use refrain::Result;
use refrain::experiment::{Count, Coverage, Exploration, ExploreOptions, Inventory, LabelledFigures, Lengths};
use refrain::text::{Encoding, visible};
use unicode_width::UnicodeWidthStr;

use super::column_flags::ColumnFlags;
use super::flags::ThreadFlag;
use super::output::{note, print, print_json};
use super::progress::ReadingDisplay;

/// The JSON has longer lists.
const LISTED: usize = 10;
const LISTED_CLASSES: usize = 50;

#[derive(clap::Args)]
pub struct Args {
    /// Labelled or plain text: a file (also gzipped), a folder or a URL
    path: OsString,
    /// Take it as plain text, even if it is a table or a folder
    #[arg(long, conflicts_with_all = ["text_column", "label_column", "labels"])]
    plain: bool,
    /// Measure how many of the tokens these word vectors know
    #[arg(long, value_name = "FILE")]
    vectors: Option<OsString>,
    /// Write plots as SVG files into this new or empty folder
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,
    /// The encoding of the text [default: detected]
    #[arg(long, value_name = "NAME")]
    encoding: Option<Encoding>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    threads: ThreadFlag,
    #[command(flatten)]
    columns: ColumnFlags,
}

pub fn run(args: &Args) -> Result<()> {
    args.threads.start_pool()?;
    let (columns, vectors) = (args.columns.columns(), args.vectors.clone().map(Into::into));
    let options = ExploreOptions { columns, encoding: args.encoding, plain: args.plain, vectors };
    let mut display = ReadingDisplay::default();
    let found = Exploration::of(&args.path.clone().into(), &options, &mut |event| display.hear(event))?;
    if let Some(out) = &args.out {
        found.write_plots(out)?.iter().for_each(|plot| note(format_args!("wrote {}", plot.display())));
    }
    if args.json { print_json(&found) } else { print(describe(&found).join("\n")) }
}

fn number(count: usize) -> String {
    HumanCount(count as u64).to_string()
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

fn describe(found: &Exploration) -> Vec<String> {
    let (row, tokens) = if found.labelled.is_some() { ("row", "tokens") } else { ("line", "words") };
    let mut lines =
        vec![format!("{:12}{}, of which {} blank", format!("{row}s"), number(found.rows), number(found.blank_rows))];
    let measures = [("characters", &found.characters, &found.alphabet), (tokens, &found.tokens, &found.vocabulary)];
    for (what, Lengths { total, min, median, mean, p95, max, .. }, Inventory { distinct, once, commonest, .. }) in
        measures
    {
        let [total, distinct, once, min, median, p95, max] =
            [total, distinct, once, min, median, p95, max].map(|&count| number(count));
        lines.push(format!("{what:12}{total}; {distinct} distinct, {once} of them seen once"));
        lines.push(format!("  a {row:8}{min} to {max}; median {median}, mean {mean:.1}, 95% within {p95}"));
        lines.push(format!("  commonest {}", names(commonest)));
    }
    if let Some(Coverage { distinct, tokens: all, has_subwords, missing, .. }) = &found.coverage {
        let rest = if *has_subwords { "; the rest get vectors from subwords" } else { "" };
        lines.push(format!(
            "vectors     know {} of the {tokens} and {} of the distinct ones{rest}",
            percent(*all),
            percent(*distinct)
        ));
        lines.push(format!("  missing   {}", names(missing)));
    }
    found.labelled.iter().for_each(|labelled| lines.extend(describe_labels(labelled, found.rows)));
    lines
}

fn names(counts: &[Count]) -> String {
    let names: Vec<String> = counts.iter().take(LISTED).map(|count| visible(&count.name)).collect();
    if names.is_empty() { "none".into() } else { names.join("  ") }
}

fn describe_labels(figures: &LabelledFigures, rows: usize) -> Vec<String> {
    let LabelledFigures { classes, duplicate_rows, conflicting_texts, giveaways, .. } = figures;
    let share = |part: usize, all: usize| percent(part as f64 / all as f64);
    let mut lines = vec![
        format!(
            "duplicates  {} rows ({}) repeat an earlier text; {} texts have several labels",
            number(*duplicate_rows),
            share(*duplicate_rows, rows),
            number(*conflicting_texts)
        ),
        format!(
            "baseline    {} accuracy, by always answering {}",
            percent(figures.majority_baseline),
            visible(&classes[0].name)
        ),
        format!("\nclasses     {}", number(classes.len())),
    ];
    let class = |Count { name, count }: &Count| [visible(name), number(*count), share(*count, rows)];
    lines.extend(aligned(classes.iter().take(LISTED_CLASSES).map(class).collect()));
    if classes.len() > LISTED_CLASSES {
        lines.push("  and smaller ones, which --json lists".into());
    }
    lines.push(
        if giveaways.is_empty() { "\nno token gives a label away" } else { "\ntokens that give a label away" }.into(),
    );
    let giveaways = giveaways.iter().take(LISTED).map(|found| {
        let rows = format!("in {} rows,", number(found.rows));
        [
            visible(&found.token),
            rows,
            format!("{} of them {}", share(found.rows_with_label, found.rows), visible(&found.label)),
        ]
    });
    lines.extend(aligned(giveaways.collect()));
    lines
}

/// The first cells are flush left and the second flush right, however wide their characters are.
fn aligned(rows: Vec<[String; 3]>) -> Vec<String> {
    let [first, second] = [0, 1].map(|column| rows.iter().map(|cells| cells[column].width()).max().unwrap_or(0));
    let line = |[name, count, rest]: [String; 3]| {
        format!("  {name}{}  {count:>second$}  {rest:>5}", " ".repeat(first - name.width()))
    };
    rows.into_iter().map(line).collect()
}
