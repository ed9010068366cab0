//! All the settings of a run, from a built-in recipe or a TOML file.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use toml::{Table, Value};

use super::keys::{Keys, nearest};
use super::{BayesRecipe, ClassifierRecipe, SeedVectors, VectorRecipe, read_text};
use crate::data::{Preparation, Source, SplitSettings};
use crate::error::{Error, Result};
use crate::models::LanguageSettings;
use crate::text::{TextSettings, WordRules};
use crate::train::{OptimizerSettings, Schedule, TrainSettings};

const MAX_RECIPE_BYTES: u64 = 1 << 20;
/// The file that it names may move; its fingerprint tells whether it is the same.
pub(super) const VECTOR_PATH: &str = "vectors.path";
pub(super) const KIND_IS_FIXED: &str = "kind cannot be changed; start from a recipe of that kind";

/// A recipe that ships with refrain.
#[derive(Clone, Copy, Debug)]
pub struct BuiltInRecipe {
    /// What `refrain train` calls it.
    pub name: &'static str,
    toml: &'static str,
}

/// The recipes that ship with refrain. A file that names no base has the first of its kind, or else the first;
/// but a language model with a `words` table has `word-lm`.
pub const BUILT_IN_RECIPES: &[BuiltInRecipe] = &[
    BuiltInRecipe { name: "char-lm", toml: include_str!("../../recipes/char-lm.toml") },
    BuiltInRecipe { name: "char-lm-large", toml: include_str!("../../recipes/char-lm-large.toml") },
    BuiltInRecipe { name: "word-lm", toml: include_str!("../../recipes/word-lm.toml") },
    BuiltInRecipe { name: "word-lm-large", toml: include_str!("../../recipes/word-lm-large.toml") },
    BuiltInRecipe { name: "classify", toml: include_str!("../../recipes/classify.toml") },
    BuiltInRecipe { name: "emoji", toml: include_str!("../../recipes/emoji.toml") },
    BuiltInRecipe { name: "naive-bayes", toml: include_str!("../../recipes/naive-bayes.toml") },
    BuiltInRecipe { name: "bow-mlp", toml: include_str!("../../recipes/bow-mlp.toml") },
    BuiltInRecipe { name: "embedding-mlp", toml: include_str!("../../recipes/embedding-mlp.toml") },
    BuiltInRecipe { name: "word2vec", toml: include_str!("../../recipes/word2vec.toml") },
    BuiltInRecipe { name: "fasttext", toml: include_str!("../../recipes/fasttext.toml") },
];

impl BuiltInRecipe {
    /// What it trains, in one line.
    pub fn summary(&self) -> &'static str {
        self.toml.lines().next().unwrap_or_default().trim_start_matches("# ")
    }

    pub(super) fn named(name: &str) -> Option<&'static Self> {
        BUILT_IN_RECIPES.iter().find(|recipe| recipe.name == name)
    }

    fn nearest(name: &str) -> &'static str {
        nearest(name, BUILT_IN_RECIPES.iter().map(|recipe| recipe.name))
    }
}

/// What a recipe trains, which decides its other keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Kind {
    /// A model of the next token.
    LanguageModel,
    /// A recurrent classifier.
    Classifier,
    /// A classifier of dense layers on word vectors.
    EmbeddingMlp,
    /// A classifier of dense layers on a bag of n-grams.
    BowMlp,
    /// A multinomial naive Bayes classifier.
    NaiveBayes,
    /// A vector for each word.
    Word2vec,
    /// A vector for each word and each character n-gram.
    Fasttext,
}

/// Every setting of a run that trains a language model.
// Runs store this in full and must open for ever, so a key added later needs a serde default that changes nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Recipe {
    /// What is trained.
    pub kind: Kind,
    /// How text is cleaned.
    pub text: TextSettings,
    /// How it becomes words; `None` for a model of characters.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub words: Option<WordRules>,
    /// What the words' vectors start from; `None` for a model of characters.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vectors: Option<SeedVectors>,
    /// How it is split.
    pub data: SplitSettings,
    /// The model.
    pub model: LanguageSettings,
    /// How long and how fast it trains.
    pub train: TrainSettings,
    /// The update rule.
    pub optimizer: OptimizerSettings,
    /// The course of the learning rate.
    pub schedule: Schedule,
}

impl Recipe {
    /// The built-in recipe of this name, or else the TOML file at this path.
    pub fn load(name: impl AsRef<Path>) -> Result<Self> {
        AnyRecipe::load_as(name.as_ref())
    }

    /// This recipe after `KEY=VALUE` assignments such as `model.cell=gru`.
    pub fn with(&self, assignments: &[impl AsRef<str>]) -> Result<Self> {
        self.assigned(assignments)
    }

    /// Refuses values that are out of range.
    pub fn validate(&self) -> Result<()> {
        if self.kind != Kind::LanguageModel {
            return Err(Error::Usage(KIND_IS_FIXED.into()));
        }
        self.words.iter().try_for_each(WordRules::validate)?;
        self.data.validate()?;
        self.model.validate()?;
        self.train.validate()?;
        self.optimizer.validate()?;
        self.schedule.validate()
    }

    /// All settings, as a recipe file.
    pub fn to_toml(&self) -> String {
        self.stored()
    }

    pub(super) fn preparation(&self) -> Preparation<'_> {
        Preparation { text: &self.text, words: self.words.as_ref(), split: &self.data }
    }
}

impl Settings for Recipe {
    const TRAINS: &str = "a language model";

    fn of(recipe: AnyRecipe) -> Option<Self> {
        if let AnyRecipe::Language(recipe) = recipe { Some(recipe) } else { None }
    }

    fn check(&self) -> Result<()> {
        self.validate()
    }

    fn epochs(&self) -> u64 {
        self.train.epochs
    }

    fn fixes_weights(key: &str) -> bool {
        let of_text = ["text.ascii", "words.lowercase", "words.punctuation", "words.numbers", "words.line_ends"];
        let of_model = ["cell", "embedding", "hidden", "layers", "dense", "tied"];
        of_text.contains(&key) || key.strip_prefix("model.").is_some_and(|name| of_model.contains(&name))
    }
}

/// What the recipes of all kinds can do.
pub(super) trait Settings: Clone + PartialEq + Serialize + DeserializeOwned {
    /// What such a recipe trains, for messages.
    const TRAINS: &str;

    fn of(recipe: AnyRecipe) -> Option<Self>;
    /// Refuses values that are out of range.
    fn check(&self) -> Result<()>;
    fn epochs(&self) -> u64;

    /// Whether weights are tied to this key, so that `--init` cannot change it.
    fn fixes_weights(_key: &str) -> bool {
        true
    }

    fn assigned(&self, assignments: &[impl AsRef<str>]) -> Result<Self> {
        let mut keys = self.keys();
        let assigned = assignments.iter().try_for_each(|assignment| keys.assign(assignment.as_ref()));
        assigned.and_then(|()| Self::from_keys(keys)).map_err(Error::Usage)
    }

    fn stored(&self) -> String {
        toml::to_string(self).expect("a recipe is a table of plain values")
    }

    fn keys(&self) -> Keys {
        Keys::of(Table::try_from(self).expect("a recipe is a table of plain values"))
    }

    fn from_keys(keys: Keys) -> Result<Self, String> {
        let recipe: Self = serde_path_to_error::deserialize(keys.into_table()).map_err(|error| {
            format!("{}: {}", error.path(), error.inner().message().replace("unknown variant", "unknown value"))
        })?;
        recipe.check().map_err(|error| error.to_string())?;
        Ok(recipe)
    }
}

/// A recipe of whatever kind.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum AnyRecipe {
    /// It trains a language model.
    Language(Recipe),
    /// It trains a classifier that is a network.
    Classifier(Box<ClassifierRecipe>),
    /// It trains a naive Bayes classifier.
    Bayes(BayesRecipe),
    /// It trains word vectors.
    Vectors(VectorRecipe),
}

impl AnyRecipe {
    /// The built-in recipe of this name, or else the TOML file at this path.
    pub fn load(name: impl AsRef<Path>) -> Result<Self> {
        let (path, shown) = (name.as_ref(), name.as_ref().to_string_lossy());
        let text = match (BuiltInRecipe::named(&shown), path.metadata()) {
            (Some(built_in), _) => built_in.toml.to_owned(),
            (None, Ok(file)) if file.len() > MAX_RECIPE_BYTES => {
                return Err(Error::Usage(format!(
                    "{shown} is too large for a recipe; text to train on follows --data"
                )));
            }
            (None, Ok(file)) if !file.is_dir() => read_text(&Source::Path(path.into()), None, &mut |_| ())?,
            (None, _) => {
                let hint = format!("did you mean '{}'? `refrain recipes` lists them", BuiltInRecipe::nearest(&shown));
                return Err(Error::Usage(format!("'{shown}' is neither a file nor a built-in recipe; {hint}")));
            }
        };
        let recipe = keys_of(&text).and_then(Self::from_keys);
        recipe.map_err(|problem| Error::Usage(format!("in the recipe {shown}: {problem}")))
    }

    /// This recipe after `KEY=VALUE` assignments such as `model.cell=gru`.
    pub fn with(&self, assignments: &[impl AsRef<str>]) -> Result<Self> {
        match self {
            Self::Language(recipe) => recipe.assigned(assignments).map(Self::Language),
            Self::Classifier(recipe) => recipe.assigned(assignments).map(Box::new).map(Self::Classifier),
            Self::Bayes(recipe) => recipe.assigned(assignments).map(Self::Bayes),
            Self::Vectors(recipe) => recipe.assigned(assignments).map(Self::Vectors),
        }
    }

    /// All settings, as a recipe file.
    pub fn to_toml(&self) -> String {
        toml::to_string(self).expect("a recipe is a table of plain values")
    }

    pub(super) fn keys(&self) -> Keys {
        Keys::of(Table::try_from(self).expect("a recipe is a table of plain values"))
    }

    pub(super) fn epochs(&self) -> u64 {
        self.keys().get("train.epochs").and_then(Value::as_integer).map_or(1, |epochs| epochs as u64)
    }

    /// The error for a `run` of this recipe that was taken for one that holds what is `wanted`.
    pub(super) fn mistaken(&self, run: &Path, wanted: &str) -> Error {
        let (holds, command) = match self {
            Self::Language(_) => (Recipe::TRAINS, "generate"),
            Self::Classifier(_) => (ClassifierRecipe::TRAINS, "predict"),
            Self::Bayes(_) => (BayesRecipe::TRAINS, "predict"),
            Self::Vectors(_) => (VectorRecipe::TRAINS, "vectors"),
        };
        Error::Usage(format!("{} holds {holds}, not {wanted}; see `refrain {command}`", run.display()))
    }

    pub(super) fn load_as<R: Settings>(name: &Path) -> Result<R> {
        let other_kind = || Error::Usage(format!("the recipe {} does not train {}", name.display(), R::TRAINS));
        R::of(Self::load(name)?).ok_or_else(other_kind)
    }

    /// Reads what [`to_toml`](Self::to_toml) wrote, taking nothing from a built-in recipe, which may have changed.
    pub(super) fn from_stored(text: &str) -> Result<Self, String> {
        Self::from_keys(Keys::of(parse(text)?))
    }

    fn from_keys(keys: Keys) -> Result<Self, String> {
        match keys.get("kind").and_then(|kind| kind.clone().try_into().ok()) {
            Some(Kind::Word2vec | Kind::Fasttext) => VectorRecipe::from_keys(keys).map(Self::Vectors),
            Some(Kind::Classifier | Kind::EmbeddingMlp | Kind::BowMlp) => {
                ClassifierRecipe::from_keys(keys).map(Box::new).map(Self::Classifier)
            }
            Some(Kind::NaiveBayes) => BayesRecipe::from_keys(keys).map(Self::Bayes),
            Some(Kind::LanguageModel) | None => Recipe::from_keys(keys).map(Self::Language),
        }
    }
}

fn parse(text: &str) -> Result<Table, String> {
    text.parse().map_err(|error: toml::de::Error| error.to_string().trim_end().to_owned())
}

/// The settings of a recipe, over those of its base.
fn keys_of(text: &str) -> Result<Keys, String> {
    let mut table = parse(text)?;
    let base = match table.remove("base") {
        None => {
            let is_of_kind = |other: &&BuiltInRecipe| {
                parse(other.toml)
                    .is_ok_and(|other| other.get("kind") == table.get("kind") && !other.contains_key("base"))
            };
            let first = BUILT_IN_RECIPES.iter().find(is_of_kind).unwrap_or(&BUILT_IN_RECIPES[0]);
            BuiltInRecipe::named("word-lm")
                .filter(|_| first.name == "char-lm" && table.contains_key("words"))
                .unwrap_or(first)
        }
        Some(Value::String(base)) => BuiltInRecipe::named(&base).ok_or_else(|| {
            format!("the base '{base}' is not a built-in recipe; did you mean '{}'?", BuiltInRecipe::nearest(&base))
        })?,
        Some(other) => return Err(format!("base is {other}, but must be the name of a built-in recipe")),
    };
    if base.toml == text {
        // By way of the recipe itself, which adds the tables that the file leaves to their defaults.
        let recipe = AnyRecipe::from_keys(Keys::of(table))?;
        return parse(&recipe.to_toml()).map(Keys::of);
    }
    let mut keys = keys_of(base.toml)?;
    keys.overlay(Keys::of(table))?;
    Ok(keys)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::Cell;

    fn refusal(assignment: &str) -> String {
        match Recipe::load("char-lm").unwrap().with(&[assignment]) {
            Err(Error::Usage(message)) => message,
            other => panic!("{assignment} gave {other:?}"),
        }
    }

    #[test]
    fn built_in_recipes_load_and_survive_storage() {
        for built_in in BUILT_IN_RECIPES {
            let recipe = AnyRecipe::load(built_in.name).unwrap();
            assert_eq!(AnyRecipe::from_stored(&recipe.to_toml()), Ok(recipe));
        }
    }

    #[test]
    fn values_are_read_as_people_type_them() {
        let typed = ["model.cell=gru", "model.dropout = .25", "optimizer.clip_norm=5", "train.max_steps=1_000"];
        let Recipe { model, optimizer, train, .. } = Recipe::load("char-lm").unwrap().with(&typed).unwrap();
        assert_eq!((model.cell, model.dropout, optimizer.clip_norm, train.max_steps), (Cell::Gru, 0.25, 5.0, 1000));
    }

    #[test]
    fn an_unknown_key_gets_the_nearest_one() {
        let typos = [
            ("model.hiden", "model.hidden"),
            ("model.hidden_size", "model.hidden"),
            ("epochs", "train.epochs"),
            ("train.epoch", "train.epochs"),
            ("train.lr", "train.learning_rate"),
            ("train.dropout", "model.dropout"),
            ("Train.Batch-Size", "train.batch_size"),
        ];
        for (typed, meant) in typos {
            assert_eq!(refusal(&format!("{typed}=1")), format!("unknown setting '{typed}'; did you mean '{meant}'?"));
        }
    }

    #[test]
    fn every_key_refuses_nonsense_by_name() {
        ["char-lm", "word-lm"].iter().for_each(|name| refuses_nonsense(&Recipe::load(name).unwrap()));
        refuses_nonsense(&AnyRecipe::load_as::<BayesRecipe>("naive-bayes".as_ref()).unwrap());
        for name in ["classify", "bow-mlp", "embedding-mlp"] {
            refuses_nonsense(&AnyRecipe::load_as::<ClassifierRecipe>(name.as_ref()).unwrap());
        }
    }

    fn refuses_nonsense(recipe: &impl Settings) {
        let table = recipe.keys().into_table();
        for (section, names) in table.iter().filter_map(|(section, names)| Some((section, names.as_table()?))) {
            for (name, value) in names.keys().flat_map(|name| ["-1", "nan", "inf", "x", ""].map(|value| (name, value)))
            {
                let key = format!("{section}.{name}");
                let refusal = recipe.assigned(&[format!("{key}={value}")]).err().map(|error| error.to_string());
                let is_path = ["vectors.path", "text.replacements"].contains(&&*key);
                assert!(is_path || refusal.is_some_and(|refusal| refusal.starts_with(&key)), "{key}={value}");
            }
        }
    }
}
