//! The flags that say where labelled text has its texts and labels.

use std::path::PathBuf;

use refrain::data::Columns;

/// `--text-column`, `--label-column` and `--labels`.
#[derive(clap::Args)]
#[command(next_help_heading = "Labelled text")]
pub struct ColumnFlags {
    /// The column of the texts: a name, or a number from 1 [default: the obvious one]
    #[arg(long, value_name = "COLUMN")]
    text_column: Option<String>,
    /// The column of the labels: a name, or a number from 1 [default: the obvious one]
    #[arg(long, value_name = "COLUMN")]
    label_column: Option<String>,
    /// A table that gives each label a name, in rows such as 0,negative
    #[arg(long, value_name = "FILE")]
    labels: Option<PathBuf>,
}

impl ColumnFlags {
    pub fn columns(&self) -> Columns {
        Columns { text: self.text_column.clone(), label: self.label_column.clone(), names: self.labels.clone() }
    }
}
