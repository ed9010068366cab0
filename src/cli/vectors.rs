//! `refrain vectors`.

use std::ffi::{OsStr, OsString};
use std::time::Duration;

use clap::Subcommand;
use indicatif::{HumanBytes, HumanCount};
use rayon::prelude::*;
use refrain::bench::VectorTiming;
use refrain::data::Source;
use refrain::experiment::{open_vectors, read_text};
use refrain::text::Encoding;
use refrain::vectors::{AnalogyScore, Evaluation, Found, Info, Matching, Neighbour, Search, Vectors, evaluate};
use refrain::{Error, Result};
use serde::Serialize;
use serde_json::json;

use super::flags::ThreadFlag;
use super::output::{note, print, print_json, print_part};
use super::progress::{ReadingDisplay, bar};

/// The values that are turned into text between two writes.
const VALUES_PER_WRITE: usize = 1 << 18;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    threads: ThreadFlag,
}

#[derive(Subcommand)]
enum Command {
    /// Describe a vector file
    Info(File),
    /// Print the vectors of words
    Get(Words),
    /// List the words nearest to a word
    Similar {
        #[command(flatten)]
        file: File,
        /// It need not be in the file if that has subwords
        word: OsString,
        #[command(flatten)]
        search: SearchFlags,
    },
    /// A is to B as C is to what? For instance: man king woman
    Analogy {
        #[command(flatten)]
        file: File,
        /// The three words
        #[arg(value_names = ["A", "B", "C"], num_args = 3, required = true, action = clap::ArgAction::Set)]
        words: Vec<OsString>,
        #[command(flatten)]
        search: SearchFlags,
    },
    /// Score the vectors on a list of word similarities or analogies
    Eval {
        #[command(flatten)]
        file: File,
        /// Lines of two words and a score, or of four words: a file (also gzipped) or a URL
        list: OsString,
        /// Use only so many of the vector file's first words
        #[arg(long, value_name = "N", default_value_t = Matching::default().words)]
        words: usize,
        /// Tell upper from lower case
        #[arg(long)]
        case_sensitive: bool,
        /// The encoding of the list [default: detected]
        #[arg(long, value_name = "NAME")]
        encoding: Option<Encoding>,
    },
    /// Print the vectors of whole texts, as fastText computes them
    Sentence(Texts),
    /// Label texts with a supervised fastText model
    Classify {
        #[command(flatten)]
        texts: Texts,
        /// How many labels to list
        #[arg(long, value_name = "N", default_value_t = 3)]
        top: usize,
    },
    /// Time look-ups of words and queries for their neighbours, a second each
    Bench(Words),
}

#[derive(clap::Args)]
struct File {
    /// A fastText, word2vec or GloVe file (also gzipped), a URL, or a word2vec or fasttext run
    file: OsString,
}

#[derive(clap::Args)]
struct Words {
    #[command(flatten)]
    file: File,
    /// Put -- before them if one starts with a hyphen
    #[arg(value_name = "WORD", required_unless_present = "input")]
    words: Vec<OsString>,
    /// Also take each line of this file as a word
    #[arg(long, value_name = "FILE")]
    input: Option<OsString>,
}

#[derive(clap::Args)]
struct Texts {
    #[command(flatten)]
    file: File,
    /// Words parted by spaces
    #[arg(value_name = "TEXT", required = true)]
    texts: Vec<String>,
}

#[derive(clap::Args)]
struct SearchFlags {
    /// How many words to list
    #[arg(long, value_name = "N", default_value_t = 10)]
    top: usize,
    /// Read all vectors instead of keeping an index of a large file in the cache
    #[arg(long)]
    no_index: bool,
}

pub fn run(args: &Args) -> Result<()> {
    args.threads.start_pool()?;
    let json = args.json;
    match &args.command {
        Command::Info(file) => print_info(&file.open()?.info(), json),
        Command::Get(words) => words.with(|vectors, words| print_vectors(vectors, words, json)),
        Command::Bench(words) => words.with(|vectors, words| {
            let timing = VectorTiming::measure(vectors, &indexed(vectors)?, words, Duration::from_secs(1))?;
            let (rate, query_ms) = (HumanCount(timing.lookups_per_second as u64), timing.query_ms);
            if json {
                print_json(&timing)
            } else {
                print(format_args!("{rate} look-ups a second; {query_ms:.3} ms a query"))
            }
        }),
        Command::Similar { file, word, search } => {
            let (vectors, word) = (file.open()?, word.as_encoded_bytes());
            print_neighbours(&search.prepare(&vectors, &[word])?.similar(word, search.top)?, json)
        }
        Command::Analogy { file, words, search } => {
            let (vectors, words) = (file.open()?, [0, 1, 2].map(|at| words[at].as_encoded_bytes()));
            print_neighbours(&search.prepare(&vectors, &words)?.analogy(words, search.top)?, json)
        }
        &Command::Eval { ref file, ref list, words, case_sensitive, encoding } => {
            let list = read(list, encoding)?;
            print_evaluation(&evaluate(&file.open()?, &list, Matching { words, case_sensitive })?, json)
        }
        Command::Sentence(texts) => texts.for_each(|vectors, text| match (vectors.sentence(text)?, json) {
            (vector, true) => print_json(&SentenceLine { text, vector }),
            (vector, false) => print(spaced(&vector)),
        }),
        Command::Classify { texts, top } => {
            texts.for_each(|vectors, text| match (vectors.classify(text, *top)?, json) {
                (predictions, true) => print_json(&json!({"text": text, "predictions": predictions})),
                (predictions, false) => {
                    let shown: Vec<_> =
                        predictions.iter().map(|it| format!("{} {:.4}", it.label, it.probability)).collect();
                    print(shown.join("  "))
                }
            })
        }
    }
}

fn read(source: &OsStr, encoding: Option<Encoding>) -> Result<String> {
    let mut display = ReadingDisplay::default();
    read_text(&Source::from(source.to_owned()), encoding, &mut |event| display.hear(event))
}

impl File {
    fn open(&self) -> Result<Vectors> {
        let mut display = ReadingDisplay::default();
        open_vectors(&Source::from(self.file.clone()), &mut |event| display.hear(event))
    }
}

impl Words {
    fn with(&self, work: impl FnOnce(&Vectors, &[&[u8]]) -> Result<()>) -> Result<()> {
        let lines = self.input.as_deref().map(|input| read(input, None)).transpose()?.unwrap_or_default();
        let lines = lines.split(['\n', '\r']).map(str::trim_ascii).filter(|line| !line.is_empty()).map(str::as_bytes);
        work(
            &self.file.open()?,
            &self.words.iter().map(|word| word.as_encoded_bytes()).chain(lines).collect::<Vec<_>>(),
        )
    }
}

impl Texts {
    fn for_each(&self, show: impl Fn(&Vectors, &str) -> Result<()>) -> Result<()> {
        let vectors = self.file.open()?;
        self.texts.iter().try_for_each(|text| show(&vectors, text))
    }
}

impl SearchFlags {
    fn prepare<'a>(&self, vectors: &'a Vectors, words: &[&[u8]]) -> Result<Search<'a>> {
        // A mistyped word should not have to wait for an index.
        if self.no_index || !words.iter().all(|word| matches!(vectors.get(word), Ok(Some(_)))) {
            return Ok(Search::direct(vectors));
        }
        indexed(vectors)
    }
}

fn indexed(vectors: &Vectors) -> Result<Search<'_>> {
    let mut progress = None;
    let start = || {
        note(format_args!("indexing {} words, once; --no-index skips this", HumanCount(vectors.len() as u64)));
        bar(vectors.len() as u64, "[{bar:18}] {eta} left")
    };
    let search = Search::cache_folder().and_then(|cache| {
        Search::indexed(vectors, &cache, &mut |done| progress.get_or_insert_with(start).set_position(done as u64))
    });
    drop(progress);
    search.or_else(|error| match error {
        Error::Io { .. } => {
            note(format_args!("warning: searching without an index: {error}"));
            Ok(Search::direct(vectors))
        }
        error => Err(error),
    })
}

#[derive(Serialize)]
struct WordLine<'a> {
    word: &'a str,
    vector: Option<&'a [f32]>,
    in_vocabulary: bool,
}

#[derive(Serialize)]
struct SentenceLine<'a> {
    text: &'a str,
    vector: Vec<f32>,
}

fn to_json(value: &(impl Serialize + ?Sized)) -> String {
    serde_json::to_string(value).expect("words and numbers are plain data")
}

/// The shortest digits that read back as the same numbers.
fn spaced(vector: &[f32]) -> String {
    to_json(vector).trim_matches(['[', ']']).replace(',', " ")
}

fn print_vectors(vectors: &Vectors, words: &[&[u8]], json: bool) -> Result<()> {
    // fastText answers a word that it has nothing for with zeros.
    let has_every_word = vectors.info().fasttext.is_some();
    let line = |word: &&[u8]| {
        let (mut vector, shown) = (vec![0.0; vectors.dimensions()], String::from_utf8_lossy(word));
        let found = vectors.read(word, &mut vector)?;
        let vector = (has_every_word || found != Found::Nothing).then_some(&vector[..]);
        let line = match json {
            true => to_json(&WordLine { word: &shown, vector, in_vocabulary: found == Found::Word }) + "\n",
            false => vector.map(|vector| format!("{shown} {}\n", spaced(vector))).unwrap_or_default(),
        };
        Ok((line, (found == Found::Nothing).then(|| format!("'{shown}'"))))
    };
    let mut missing = Vec::new();
    for words in words.chunks(VALUES_PER_WRITE / vectors.dimensions()) {
        let (lines, lacking): (Vec<_>, Vec<_>) = words.par_iter().map(line).collect::<Result<_>>()?;
        print_part(&lines.concat())?;
        missing.extend(lacking.into_iter().flatten());
    }
    let more = if missing.len() > 5 { format!(" and {} more", missing.len() - 5) } else { String::new() };
    let problem =
        format!("{} has no vector for {}{more}", vectors.path().display(), missing[..missing.len().min(5)].join(", "));
    match (missing.is_empty(), has_every_word) {
        (false, false) => return Err(Error::Data(problem)),
        (false, true) => note(format_args!("warning: {problem}; zeros stand in, as in fastText")),
        (true, _) => {}
    }
    Ok(())
}

fn print_info(info: &Info, json: bool) -> Result<()> {
    if json {
        return print_json(info);
    }
    print(format_args!("format      {}, {}", info.format, HumanBytes(info.bytes)))?;
    print(format_args!("words       {}\ndimensions  {}", HumanCount(info.words as u64), info.dimensions))?;
    let Some(header) = &info.fasttext else { return Ok(()) };
    let version = header.version.map_or("from before versions".into(), |version| format!("version {version}"));
    let quantized = if header.quantized { ", quantized" } else { "" };
    print(format_args!("model       {}, loss {}, {version}{quantized}", header.model, header.loss))?;
    if header.maxn > 0 && header.bucket > 0 {
        let buckets = HumanCount(header.bucket as u64);
        print(format_args!("subwords    {} to {} characters, {buckets} buckets", header.minn, header.maxn))?;
    }
    if header.labels > 0 { print(format_args!("labels      {}", header.labels)) } else { Ok(()) }
}

fn print_neighbours(neighbours: &[Neighbour], json: bool) -> Result<()> {
    neighbours.iter().try_for_each(|neighbour| match json {
        true => print_json(neighbour),
        false => print(format_args!("{:7.4}  {}", neighbour.similarity, neighbour.word)),
    })
}

fn print_evaluation(evaluation: &Evaluation, json: bool) -> Result<()> {
    let print_score = |name: &str, &AnalogyScore { accuracy, correct, scored, skipped, .. }: &AnalogyScore| {
        let percent = accuracy.map_or("-".into(), |share| format!("{:.2}%", 100.0 * share));
        print(format_args!("{percent:>7}  {correct:>6} of {scored:<6} {skipped:>6} skipped  {name}"))
    };
    match evaluation {
        _ if json => print_json(evaluation),
        Evaluation::Similarity { spearman, pearson, scored, skipped } => {
            print(format_args!("Spearman {spearman:.4}  Pearson {pearson:.4}  ({scored} pairs, {skipped} skipped)"))
        }
        Evaluation::Analogy { total, sections } => {
            sections.iter().try_for_each(|(name, score)| print_score(name, score))?;
            print_score("in all", total)
        }
    }
}
