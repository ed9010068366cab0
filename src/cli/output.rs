//! Results go to standard output and everything else to standard error. Unlike `println!`, none of these panics.

use std::fmt::Display;
use std::io::{self, Write};

use refrain::experiment::Table;
use refrain::{Error, Result};
use serde::Serialize;

/// Prints a result and a line break.
pub fn print(text: impl Display) -> Result<()> {
    writeln!(io::stdout(), "{text}").map_err(write_failed)
}

/// Prints part of a result at once.
pub fn print_part(text: &str) -> Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(text.as_bytes()).and_then(|()| out.flush()).map_err(write_failed)
}

/// Prints a result as one line of JSON.
pub fn print_json(value: &impl Serialize) -> Result<()> {
    print(serde_json::to_string(value).map_err(|cause| write_failed(cause.into()))?)
}

/// Prints aligned columns.
pub fn print_table(Table { header, rows, .. }: Table) -> Result<()> {
    let mut table = comfy_table::Table::new();
    table.load_style(comfy_table::presets::NOTHING).add_row(header);
    table.add_rows(rows.iter().map(|row| row.iter().map(|cell| on_one_line(cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    print(table.trim_fmt())
}

/// Prints progress, a warning or an error.
pub fn note(text: impl Display) {
    // One write, or the lines of several processes run into each other. Work goes on when nobody reads them.
    let _ = io::stderr().write_all(format!("{text}\n").as_bytes());
}

/// Users' text without the control characters that would break a line or steer a terminal.
pub fn on_one_line(text: &str) -> String {
    text.replace(char::is_control, " ")
}

fn write_failed(cause: io::Error) -> Error {
    Error::Io { action: "write to", path: "standard output".into(), cause }
}
