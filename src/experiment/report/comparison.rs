//! Several runs side by side.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use maud::{Markup, html};
use walkdir::WalkDir;

use super::page::{document, figure, shown};
use crate::error::{Error, Result};
use crate::experiment::folder::{Folder, write_atomically};
use crate::experiment::plot::{self, Curve};
use crate::experiment::summary::{Figures, Summary};

/// Enough for `runs/project/search/trial`, without wandering through a whole disk.
const DEEPEST: usize = 4;
const MOST_CURVES: usize = 100;

/// Runs in the order of their validation loss, the best first.
#[derive(Clone, Debug)]
pub struct Comparison {
    runs: Vec<Summary>,
    /// What all their paths start with.
    folder: PathBuf,
}

/// Text in columns, for people.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Table {
    /// The name of each column.
    pub header: Vec<String>,
    /// The rows, as long as the header.
    pub rows: Vec<Vec<String>>,
}

type Part = fn(&Summary) -> Option<Figures>;
type Column<'a> = (String, Box<dyn Fn(&Summary) -> Option<String> + 'a>);

impl Comparison {
    /// The runs in and under these folders. One that cannot be read goes to `skip`.
    pub fn find(folders: &[PathBuf], skip: &mut dyn FnMut(Error)) -> Result<Self> {
        let mut paths = BTreeSet::new();
        for folder in folders {
            folder.metadata().map_err(Error::io("list", folder))?;
            for entry in WalkDir::new(folder).max_depth(DEEPEST).follow_links(true) {
                match entry {
                    Ok(entry) => paths.extend(Some(entry.into_path()).filter(|path| Folder::is_run(path))),
                    Err(cause) => skip(Error::Data(cause.to_string())),
                }
            }
        }
        Ok(Self::of(paths.into_iter().filter_map(|path| Summary::read(path).map_err(&mut *skip).ok()).collect()))
    }

    pub(crate) fn of(mut runs: Vec<Summary>) -> Self {
        runs.sort_by(|a, b| a.rank().total_cmp(&b.rank()));
        let holds_all = |folder: &&Path| runs.iter().all(|other| other.run.starts_with(folder) && other.run != *folder);
        let folder =
            runs.first().and_then(|first| first.run.ancestors().find(holds_all)).unwrap_or(Path::new("")).into();
        Self { runs, folder }
    }

    /// The runs, the best first.
    pub fn runs(&self) -> &[Summary] {
        &self.runs
    }

    /// The runs of each kind of model apart, as kinds have few settings in common.
    pub fn by_kind(&self) -> BTreeMap<String, Self> {
        let mut kinds = BTreeMap::new();
        for run in &self.runs {
            let empty = || Self { runs: Vec::new(), folder: self.folder.clone() };
            kinds.entry(run.setting("kind").unwrap_or_default()).or_insert_with(empty).runs.push(run.clone());
        }
        kinds
    }

    /// The keys that have more than one value among the runs that have them.
    pub fn differing(&self) -> Vec<&str> {
        let keys: BTreeSet<&str> = self.runs.iter().flat_map(|run| run.settings.keys().map(String::as_str)).collect();
        keys.into_iter().filter(|&key| key != "kind" && self.varies(|run| run.setting(key))).collect()
    }

    /// A row for each run, with the settings that differ and its scores.
    pub fn table(&self) -> Table {
        let names = self.names();
        let mut columns: Vec<Column> = vec![
            ("recipe".into(), Box::new(|run| Some(run.recipe.clone()))),
            ("data".into(), Box::new(|run| Some(run.data.clone()))),
        ];
        columns.retain(|(_, cell)| self.varies(cell));
        for key in self.differing() {
            columns.push((key.into(), Box::new(move |run| run.setting(key))));
        }
        let epoch =
            |run: &Summary| run.best_epoch.map_or(run.epochs.to_string(), |best| format!("{best} of {}", run.epochs));
        columns.push(("epoch".into(), Box::new(move |run| Some(epoch(run)))));
        let parts: [(_, Part); 2] = [("valid", |run| run.valid), ("test", |run| run.test)];
        for ((part, of), figure) in parts.into_iter().flat_map(|part| [(part, "loss"), (part, "accuracy")]) {
            let cell = move |run: &Summary| Some(shown(figure, of(run)?.named().find(|&(name, _)| name == figure)?.1));
            columns.push((format!("{part} {figure}"), Box::new(cell)));
        }
        columns.push(("seconds".into(), Box::new(|run| Some(format!("{:.1}", run.seconds)))));
        columns.push(("status".into(), Box::new(|run| Some(run.status.to_string()))));

        let row = |(run, name): (&Summary, String)| {
            [name].into_iter().chain(columns.iter().map(|(_, cell)| cell(run).unwrap_or("-".into()))).collect()
        };
        Table {
            header: ["run".into()].into_iter().chain(columns.iter().map(|(name, _)| name.clone())).collect(),
            rows: self.runs.iter().zip(names).map(row).collect(),
        }
    }

    /// Writes the curves of the validation loss to an `.svg` file, or a page with the table too to an `.html` file.
    pub fn save(&self, path: &Path) -> Result<()> {
        let content = match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("svg") => self.overlay("Validation loss", "valid_loss"),
            Some("html" | "htm") => self.page("Runs", false),
            _ => return Err(Error::Usage(format!("{} must end in .html or .svg", path.display()))),
        };
        write_atomically(path, |out| out.write_all(content.as_bytes()))
    }

    pub(crate) fn page(&self, title: &str, is_changing: bool) -> String {
        let body = html! {
            p.lead { (self.runs.len()) " runs, the lowest validation loss first." }
            @for (kind, runs) in self.by_kind() { h2 { (kind) } (runs.section()) }
        };
        document(title, is_changing, body)
    }

    fn section(&self) -> Markup {
        let Table { header, rows } = self.table();
        let charts = [
            ("Validation loss", "valid_loss"),
            ("Validation accuracy", "valid_accuracy"),
            ("Training loss", "train_loss"),
            ("Training accuracy", "train_accuracy"),
        ];
        let charts = charts.into_iter().filter(|(_, name)| self.runs.iter().any(|run| !run.curve(name).is_empty()));
        html! {
            div.table { table {
                tr { @for name in &header { th { (name) } } }
                @for row in &rows { tr { @for cell in row { td { (cell) } } } }
            } }
            div.pair { @for (title, name) in charts { (figure(&self.overlay(title, name))) } }
        }
    }

    fn overlay(&self, title: &str, figure: &str) -> String {
        let curves = self.runs.iter().zip(self.names()).map(|(run, name)| Curve { name, points: run.curve(figure) });
        plot::curves(title, &Vec::from_iter(curves.take(MOST_CURVES)), None)
    }

    fn varies(&self, value: impl Fn(&Summary) -> Option<String>) -> bool {
        self.runs.iter().filter_map(value).collect::<BTreeSet<_>>().len() > 1
    }

    fn names(&self) -> Vec<String> {
        self.runs
            .iter()
            .map(|own| own.run.strip_prefix(&self.folder).unwrap_or(&own.run).display().to_string())
            .collect()
    }
}
