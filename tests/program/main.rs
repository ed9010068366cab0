//! Training and using models, through the `refrain` program and the library calls behind it.

mod classify;
mod clusters;
mod cuda;
mod download;
mod explore;
mod generate;
mod inputs;
mod labelled;
mod labelled_splits;
mod labelled_stream;
mod language_model;
mod long_texts;
mod manual;
mod prepare;
mod replicas;
mod reports;
mod resume;
mod scratch;
mod serve;
mod stored_runs;
mod train;
mod training_loop;
mod tune;
mod vectors;
mod word_models;
