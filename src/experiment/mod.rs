//! Recipes and run folders: training a model from files, tuning, comparing and tracking runs, and using them afterwards.
//!
//! ```no_run
//! use refrain::Device;
//! use refrain::experiment::Run;
//! use refrain::models::{Sampler, Sampling};
//!
//! let trained = Run::open("runs/char-lm-1")?.language_model(&Device::cpu()?)?;
//! let mut sampler = Sampler::new(Sampling::default(), 0)?;
//! println!("{}", trained.write(&mut trained.prompt("Once upon")?, &mut sampler, 100)?);
//! # Ok::<(), refrain::Error>(())
//! ```

mod bayes_training;
mod classifier;
mod classifier_files;
mod classifier_recipe;
mod classifier_training;
mod course;
mod dataset;
mod evaluation;
mod explore;
mod explore_counts;
mod export;
mod folder;
mod keys;
mod language_training;
mod origin;
mod plot;
mod prepare;
mod recipe;
mod records;
mod replicas;
mod report;
mod run;
mod saver;
mod search;
mod seed_vectors;
mod setup;
mod shelf;
mod suggestions;
mod summary;
mod tensor_files;
mod tracking;
mod training;
mod vector_files;
mod vector_recipe;
mod vector_training;

pub use classifier::Classifier;
pub use classifier_recipe::{BayesRecipe, BayesSettings, BayesTraining, ClassifierRecipe, VectorSettings};
pub use dataset::{Dataset, read_rows, stream_texts};
pub use evaluation::{AnyScores, Scoring, evaluate};
pub use explore::{Exploration, ExploreOptions, LabelledFigures};
pub use explore_counts::{Count, Coverage, Giveaway, Inventory, Lengths};
pub use export::{ExportFormat, export};
pub use prepare::{PreparedFile, prepare};
pub use recipe::{AnyRecipe, BUILT_IN_RECIPES, BuiltInRecipe, Kind, Recipe};
pub use records::{BayesResult, EpochMetrics, Finished, RunResult, Scores, VectorEpoch, VectorResult};
pub use report::{Comparison, Table};
pub use run::{Run, TrainedLanguageModel, read_text};
pub use search::{Axis, Search, SearchEvent, SearchOutcome, tune};
pub use seed_vectors::SeedVectors;
pub use setup::Request;
pub use suggestions::Suggestion;
pub use summary::{Figures, Status, Summary};
pub use tracking::{Mlflow, Tracker};
pub use training::{Event, Outcome, Plan, train};
pub use vector_files::open_vectors;
pub use vector_recipe::VectorRecipe;
pub use vector_training::VectorEvent;
