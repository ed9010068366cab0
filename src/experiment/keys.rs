//! Reading and changing a recipe's settings by their dotted keys, such as `model.hidden`.

use std::collections::BTreeMap;

use toml::{Table, Value};

/// Every setting of a recipe. A key that is not here already cannot be set, and a value keeps its type.
#[derive(Clone, Debug)]
pub(super) struct Keys(pub BTreeMap<String, Value>);

impl Keys {
    pub fn of(table: Table) -> Self {
        let mut keys = BTreeMap::new();
        for (name, value) in table {
            match value {
                Value::Table(inner) => {
                    keys.extend(Self::of(inner).0.into_iter().map(|(key, value)| (format!("{name}.{key}"), value)));
                }
                value => drop(keys.insert(name, value)),
            }
        }
        Self(keys)
    }

    pub fn into_table(self) -> Table {
        let mut table = Table::new();
        for (key, value) in self.0 {
            match key.split_once('.') {
                Some((section, name)) => {
                    if let Value::Table(section) = table.entry(section).or_insert(Table::new().into()) {
                        section.insert(name.into(), value);
                    }
                }
                None => drop(table.insert(key, value)),
            }
        }
        table
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.get(key)
    }

    /// Takes over all of `changes`.
    pub fn overlay(&mut self, changes: Self) -> Result<(), String> {
        changes.0.into_iter().try_for_each(|(key, value)| self.set(&key, value))
    }

    /// Applies `KEY=VALUE` as typed on a command line, where words need no quotes.
    pub fn assign(&mut self, assignment: &str) -> Result<(), String> {
        let (key, text) = assignment.split_once('=').ok_or_else(|| format!("'{assignment}' is not KEY=VALUE"))?;
        let (key, text) = (key.trim(), text.trim());
        let as_word = || Value::String(text.into());
        let value = match (self.0.get(key), text.parse::<Value>()) {
            (Some(Value::String(_)), Ok(quoted @ Value::String(_))) => quoted,
            (Some(Value::String(_)), _) => as_word(),
            (_, Ok(value)) => value,
            // TOML has no `.5`.
            (Some(Value::Float(_)), Err(_)) => text.parse().map_or_else(|_| as_word(), Value::Float),
            (_, Err(_)) => as_word(),
        };
        self.set(key, value)
    }

    /// The keys whose values differ, each with this value and the other one.
    pub fn differences<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = (&'a str, &'a Value, &'a Value)> {
        let pairs = self.0.iter().filter_map(|(key, own)| Some((key.as_str(), own, other.0.get(key)?)));
        pairs.filter(|(_, own, other)| own != other)
    }

    fn set(&mut self, key: &str, value: Value) -> Result<(), String> {
        let Some(slot) = self.0.get_mut(key) else {
            let suggestion = nearest(key, self.0.keys().map(String::as_str));
            return Err(format!("unknown setting '{key}'; did you mean '{suggestion}'?"));
        };
        *slot = match (&*slot, value) {
            (Value::Float(_), Value::Integer(whole)) => Value::Float(whole as f64),
            (Value::Integer(_), Value::Integer(whole)) if whole < 0 => {
                return Err(format!("{key} is {whole}, but cannot be negative"));
            }
            (old, new) if old.same_type(&new) => new,
            (old, new) => return Err(format!("{key} is {new}, but must be {}", kind_of(old))),
        };
        Ok(())
    }
}

fn kind_of(value: &Value) -> &'static str {
    match value {
        Value::Integer(_) => "a whole number below 2^63",
        Value::Float(_) => "a number",
        Value::Boolean(_) => "true or false",
        Value::Array(_) => "a list",
        _ => "a word in quotes",
    }
}

/// The candidate most like `typed`. What follows a dot counts most, as a key is often put in the wrong section.
pub(super) fn nearest<'a>(typed: &str, candidates: impl Iterator<Item = &'a str>) -> &'a str {
    fn last_part(key: &str) -> &str {
        key.rsplit('.').next().unwrap_or(key)
    }
    let typed = typed.to_lowercase();
    let likeness = |candidate: &str| {
        let (typed_name, name) = (last_part(&typed), last_part(candidate));
        let is_initials = name.split('_').filter_map(|word| word.chars().next()).eq(typed_name.chars());
        let of_names = if is_initials { 1.0 } else { strsim::jaro_winkler(typed_name, name) };
        3.0 * of_names + strsim::normalized_damerau_levenshtein(&typed, candidate)
    };
    candidates.max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or_default()
}
