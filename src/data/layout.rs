//! Telling how a file holds its rows, and reading them.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::path::Path;

use serde_json::{Map, Value};
use smallvec::SmallVec;

use super::Texts;
use super::columns::{Found, Wanted};
use super::labels::listed;
use super::records::{Cursor, Row};
use super::table::Table;
use crate::error::{Error, Result};

const LABEL_PREFIX: &str = "__label__";
const TABLE_EXTENSIONS: [&str; 3] = ["csv", "tsv", "tab"];
const JSON_EXTENSIONS: [&str; 3] = ["jsonl", "ndjson", "json"];
/// How many objects the keys of JSON Lines are judged by.
const SAMPLE_OBJECTS: usize = 200;

/// A file's name without its extension and that extension in lower case, both without `.gz`.
pub(super) fn stem_and_extension(name: &str) -> (&str, String) {
    let name = Path::new(name).file_name().and_then(|name| name.to_str()).unwrap_or(name);
    let name = name.strip_suffix(".gz").or_else(|| name.strip_suffix(".GZ")).unwrap_or(name);
    name.rsplit_once('.').map_or((name, String::new()), |(stem, extension)| (stem, extension.to_lowercase()))
}

pub(super) fn is_named_as_table(name: &str) -> bool {
    let (_, extension) = stem_and_extension(name);
    TABLE_EXTENSIONS.iter().chain(&JSON_EXTENSIONS).any(|known| *known == extension)
}

/// How a file holds its rows.
pub(super) enum Layout {
    /// One text a line.
    Lines,
    /// fastText's format.
    LabelledLines,
    /// With the keys of the text and the label.
    JsonLines(String, Option<String>),
    Table(Box<Table>),
}

impl Layout {
    /// Judges a file by its name and its `start`. `note` hears of guesses, and of rows that are passed over.
    pub fn of(start: Cursor, wanted: Wanted, note: &mut dyn FnMut(&str)) -> Result<Self> {
        let (_, extension) = stem_and_extension(wanted.name);
        let Some((_, first)) = start.filled_lines().next() else { return Ok(Self::Lines) };
        let is_named_json = JSON_EXTENSIONS.contains(&extension.as_str());
        if is_named_json || serde_json::from_str::<Map<String, Value>>(first).is_ok() {
            return Self::of_json(start, wanted);
        }
        let is_label = |word: Option<&str>| word.is_some_and(|word| word.starts_with(LABEL_PREFIX));
        let is_named_table = TABLE_EXTENSIONS.contains(&extension.as_str());
        let mut words = first.split_whitespace();
        if words.next().is_some_and(|word| is_label(Some(word)) && !(is_named_table && word.contains([',', ';'])))
            || (!is_named_table && is_label(words.next_back()))
        {
            return Ok(Self::LabelledLines);
        }

        Ok(Table::find(start, is_named_table, wanted, note)?.map_or(Self::Lines, |table| Self::Table(Box::new(table))))
    }

    fn of_json(start: Cursor, wanted: Wanted) -> Result<Self> {
        let objects = start.filled_lines().take(SAMPLE_OBJECTS).map(|(line, text)| object(text, wanted.name, line));
        let objects = objects.collect::<Result<Vec<_>>>()?;
        let keys: BTreeSet<&str> = objects.iter().flat_map(Map::keys).map(String::as_str).collect();
        // In the order of the first line, so that a column can be named by its number.
        let (mut keys, first) = (Vec::from_iter(keys), start.filled_lines().next().map_or("", |(_, line)| line));
        keys.sort_by_cached_key(|key| first.find(&format!("\"{key}\"")).unwrap_or(usize::MAX));
        let cells = |object: &Map<String, Value>| {
            let values: Vec<_> = keys.iter().map(|&key| object.get(key).and_then(scalar).unwrap_or_default()).collect();
            values.iter().map(AsRef::as_ref).collect()
        };
        let rows: Vec<Texts> = objects.iter().map(cells).collect();
        let Found { text, label } = wanted.find(Some(&keys.iter().copied().collect()), &Vec::from_iter(&rows))?;
        Ok(Self::JsonLines(keys[text].into(), label.map(|label| keys[label].into())))
    }

    /// Hands each whole row at `cursor` to `each`. Where labels are wanted, blank lines are not rows.
    pub fn read(
        &mut self,
        cursor: &mut Cursor,
        wanted: Wanted,
        note: &mut dyn FnMut(&str),
        each: &mut dyn FnMut(Row) -> Result<()>,
    ) -> Result<()> {
        if let Self::Table(table) = self {
            return table.read(cursor, wanted, note, each);
        }
        while let (line, Some(text)) = (cursor.line, cursor.next_line()) {
            let problem = |problem: String| Error::Data(format!("line {line} of {} {problem}", wanted.name));
            match self {
                Self::JsonLines(..) if text.trim().is_empty() => {}
                Self::LabelledLines if wanted.needs_labels && text.trim().is_empty() => {}
                Self::JsonLines(text_key, label_key) => {
                    let object = object(text, wanted.name, line)?;
                    let field = |key: &String| {
                        let value = object.get(key).ok_or_else(|| problem(format!("has no key '{key}'")))?;
                        scalar(value).ok_or_else(|| problem(format!("has a list or an object as its '{key}'")))
                    };
                    let label = label_key.as_ref().map(field).transpose()?.unwrap_or_default();
                    each(Row { line, text: &field(text_key)?, label: &label })?;
                }
                Self::LabelledLines => {
                    let (labels, text) = split_off_labels(text);
                    if wanted.needs_labels && labels.len() > 1 {
                        return Err(problem(format!(
                            "has the labels {}, but a text can have only one",
                            listed(labels.into_iter())
                        )));
                    }
                    each(Row { line, text, label: labels.first().unwrap_or(&"") })?;
                }
                _ => each(Row { line, text, label: "" })?,
            }
        }
        Ok(())
    }
}

fn object(text: &str, name: &str, line: usize) -> Result<Map<String, Value>> {
    serde_json::from_str(text).map_err(|cause| {
        let problem = match text.trim() {
            start if start.starts_with('[') || start == "{" => "a JSON array or a spread-out object is not read".into(),
            _ => format!("it breaks off or goes wrong at column {}", cause.column()),
        };
        Error::Data(format!("line {line} of {name} is not JSON Lines, which has one object a line: {problem}"))
    })
}

/// A value as a table would hold it. A list of one is its item.
fn scalar(value: &Value) -> Option<Cow<'_, str>> {
    match value {
        Value::String(text) => Some(text.into()),
        Value::Null => Some("".into()),
        Value::Array(items) if items.len() == 1 => scalar(&items[0]),
        Value::Array(_) | Value::Object(_) => None,
        Value::Bool(_) | Value::Number(_) => Some(value.to_string().into()),
    }
}

/// The labels at either end of a line in fastText's format, and the text between them.
fn split_off_labels(line: &str) -> (SmallVec<[&str; 2]>, &str) {
    let (mut labels, mut text) = (SmallVec::new(), line.trim());
    while let Some(rest) = text.strip_prefix(LABEL_PREFIX) {
        let (label, rest) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
        labels.push(label);
        text = rest.trim_start();
    }
    while let Some((rest, last)) = text.rsplit_once(char::is_whitespace)
        && let Some(label) = last.strip_prefix(LABEL_PREFIX)
    {
        labels.push(label);
        text = rest.trim_end();
    }
    (labels, text)
}
