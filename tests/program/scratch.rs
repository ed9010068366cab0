//! A scratch folder in which to run the program.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use refrain::Rng;
use serde_json::Value;
use tempfile::TempDir;

pub const FAILURE: i32 = 1;
pub const WRONG_CALL: i32 = 2;

/// A model that trains in a moment, with every kind of randomness on, however the built-in recipe is tuned.
pub const TINY: [&str; 16] = [
    "model.cell='lstm'",
    "model.dense=0",
    "model.embedding=8",
    "model.hidden=16",
    "model.layers=2",
    "model.context=12",
    "model.input_dropout=0.05",
    "model.dropout=0.05",
    "model.recurrent_dropout=0.05",
    "train.batch_size=4",
    "train.learning_rate=0.02",
    "train.epochs=2",
    "train.patience=0",
    "optimizer.weight_decay=0.01",
    "optimizer.square_decay=0.999",
    "schedule.warmup_steps=20",
];

/// Lines of words in random order: easy to spell, with characters of one to four bytes.
pub fn prose(lines: usize) -> String {
    let (words, mut rng) = (["crème", "brûlée", "fox", "jumps", "北京", "quick", "🦊", "lazy"], Rng::new(1));
    (0..lines).map(|_| [(); 4].map(|()| words[rng.below(words.len())]).join(" ") + "\n").collect()
}

/// The words of a command that trains the tiny model, followed by `more`.
pub fn tiny(more: &str) -> String {
    format!("train char-lm --device cpu --threads 1 --set {} {more}", TINY.join(" --set "))
}

pub struct Scratch(TempDir);

pub struct Printed {
    pub out: String,
    pub err: String,
}

impl Scratch {
    /// It holds some [`prose`] as `text.txt`.
    pub fn new() -> Self {
        let scratch = Self(TempDir::new().unwrap());
        scratch.write("text.txt", prose(200));
        scratch
    }

    /// With the tiny model trained into `run`.
    pub fn trained() -> Self {
        let scratch = Self::new();
        scratch.ok(&tiny("--data text.txt --out run"));
        scratch
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap_or_else(|cause| panic!("{name}: {cause}"))
    }

    pub fn text(&self, name: &str) -> String {
        String::from_utf8(self.read(name)).unwrap()
    }

    pub fn replace(&self, name: &str, old: &str, new: &str) {
        self.write(name, self.text(name).replace(old, new));
    }

    pub fn remove(&self, name: &str) {
        fs::remove_file(self.path(name)).unwrap();
    }

    pub fn json_lines(&self, name: &str) -> Vec<Value> {
        parse_lines(str::from_utf8(&self.read(name)).unwrap())
    }

    pub fn same_weights(&self, run: &str, other: &str) -> bool {
        self.read(&format!("{run}/weights.safetensors")) == self.read(&format!("{other}/weights.safetensors"))
    }

    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_refrain"));
        command.args(words.split_whitespace()).current_dir(self.0.path()).env("REFRAIN_CACHE", self.path(".cache"));
        command.env_remove("MLFLOW_TRACKING_URI");
        for proxy in ["all_proxy", "http_proxy", "https_proxy"] {
            command.env_remove(proxy).env_remove(proxy.to_uppercase());
        }
        command
    }

    /// With the cache that the environment names, if any, so that kernels are compiled once for all tests.
    pub fn with_shared_kernels(&self, words: &str) -> Command {
        let mut command = self.command(words);
        command.envs(std::env::var_os("REFRAIN_CACHE").map(|cache| ("REFRAIN_CACHE", cache)));
        command
    }

    #[track_caller]
    fn exits_with(&self, status: i32, words: &str) -> Printed {
        let output = self.command(words).output().unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert_eq!(output.status.code(), Some(status), "refrain {words}\n{err}");
        Printed { out, err }
    }

    #[track_caller]
    pub fn ok(&self, words: &str) -> Printed {
        self.exits_with(0, words)
    }

    /// The one object that the command prints with `--json`.
    #[track_caller]
    pub fn json(&self, words: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("{words} --json")).out).unwrap()
    }

    /// The command exits with `status`, prints no result, and says `reason`.
    #[track_caller]
    pub fn refuses(&self, words: &str, status: i32, reason: &str) {
        let Printed { out, err } = self.exits_with(status, words);
        assert!(out.is_empty() && err.contains(reason), "refrain {words}\ndid not say '{reason}':\n{out}{err}");
    }
}

pub fn parse_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[track_caller]
pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is not a number"))
}
