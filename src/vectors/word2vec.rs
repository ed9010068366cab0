//! Files that hold each word beside its vector: word2vec's binary and text formats, and GloVe's, which has no header.

use std::io::{self, Write};
use std::ops::Range;

use super::dictionary::{MAX_WORDS, Spans};
use super::fields::{Fields, within};
use super::{Format, MAX_DIMENSIONS, Parsed};

/// How much of a file tells text from binary.
const SAMPLE_BYTES: usize = 4096;

pub(super) struct Records {
    pub format: Format,
    pub dimensions: usize,
    pub spans: Spans,
}

/// `None` if this is none of these formats.
pub(super) fn parse(bytes: &[u8]) -> Option<Parsed<Records>> {
    let start = if bytes.starts_with("\u{feff}".as_bytes()) { 3 } else { 0 };
    let first = lines(bytes, start).next()?;
    if bytes[first.clone()].trim_ascii().contains(&b'\r') && str::from_utf8(&bytes[first.clone()]).is_ok() {
        return Some(Err("its lines end in a bare carriage return; they must end in a line feed".into()));
    }
    let leading: Vec<_> = split(&bytes[first.clone()]).take(3).map(parse_as::<i128>).collect();
    if let [Some(words), Some(dimensions)] = leading[..] {
        return Some(parse_after_header(bytes, bytes.len().min(first.end + 1), words, dimensions));
    }
    let last_is_number = split(&bytes[first.clone()]).next_back().and_then(parse_as::<f32>).is_some();
    (leading.len() > 1 && last_is_number && looks_like_text(&bytes[first.clone()])).then(|| {
        let dimensions = split(&bytes[first.clone()]).count() - 1;
        let dimensions = within("the count of numbers on the first line", dimensions as u64, 1..=MAX_DIMENSIONS)?;
        Ok(Records { format: Format::Glove, dimensions, spans: parse_text(bytes, first.start, dimensions)? })
    })
}

fn parse_after_header(bytes: &[u8], start: usize, words: i128, dimensions: i128) -> Parsed<Records> {
    let words = within("the header's word count", words, 0..=MAX_WORDS)?;
    let dimensions = within("the header's dimension count", dimensions, 1..=MAX_DIMENSIONS)?;
    let is_record = |line: Range<usize>| {
        let numbers = split(&bytes[line]).skip(1).map_while(parse_as::<f32>);
        numbers.take(dimensions).count() == dimensions
    };
    if !(lines(bytes, start).next().is_some_and(is_record) || looks_like_text(&bytes[start..])) {
        let spans = parse_binary(&mut Fields { bytes, at: start }, words, dimensions)?;
        return Ok(Records { format: Format::Word2vecBinary, dimensions, spans });
    }
    let spans = parse_text(bytes, start, dimensions)?;
    if spans.len() != words {
        return Err(format!("the header's word count is {words}, but {} words follow", spans.len()));
    }
    Ok(Records { format: Format::Word2vecText, dimensions, spans })
}

/// Words may be in any encoding, but the rest of a text file is ASCII, and raw floats are half not.
fn looks_like_text(bytes: &[u8]) -> bool {
    let is_plain = |byte: &u8| byte.is_ascii_graphic() || byte.is_ascii_whitespace();
    let mut sample = bytes[..bytes.len().min(SAMPLE_BYTES)].split(|&byte| byte == b'\n');
    sample.all(|line| split(line).skip(1).flatten().all(is_plain))
}

fn parse_binary(fields: &mut Fields, words: usize, dimensions: usize) -> Parsed<Spans> {
    let claim = format!("the {words} words of {dimensions} dimensions that its header counts");
    fields.ensure_room(&claim, words, 1 + 4 * dimensions)?;
    let mut spans = Spans::default();
    for number in 1..=words {
        // Some writers end a record with a line break.
        fields.at += fields.bytes[fields.at..].iter().take_while(|&&byte| byte == b'\n').count();
        let word = fields.until(b' ').filter(|_| fields.left() >= 4 * dimensions);
        spans.push(word.ok_or_else(|| format!("it ends within word {number} of {claim}"))?)?;
        fields.at += 4 * dimensions;
    }
    match fields.bytes[fields.at..].trim_ascii().len() {
        0 => Ok(spans),
        extra => Err(format!("{extra} more bytes follow {claim}")),
    }
}

/// Finds each line's word and counts its numbers, which are parsed only when they are read.
fn parse_text(bytes: &[u8], start: usize, dimensions: usize) -> Parsed<Spans> {
    let mut spans = Spans::default();
    for Range { start, end } in lines(bytes, start) {
        let line = &bytes[start..end];
        let fields = count_fields(line);
        let span = |field: &[u8]| {
            let start = field.as_ptr().addr() - bytes.as_ptr().addr();
            start..start + field.len()
        };
        let word = match fields.checked_sub(dimensions) {
            Some(0) if is_blank(line[0]) => Some(start..start),
            Some(0) | None => None,
            // A few words of GloVe's have spaces in them; a number among them is one too many.
            Some(parts) if split(line).take(parts).skip(1).any(|part| parse_as::<f32>(part).is_some()) => None,
            Some(parts) => split(line).take(parts).map(span).reduce(|first, next| first.start..next.end),
        };
        let wrong_count = || {
            let (line, numbers) = (line_number(bytes, start), fields - 1);
            format!("line {line} has {numbers} numbers after its word, but the dimension count is {dimensions}")
        };
        spans.push(word.ok_or_else(wrong_count)?)?;
    }
    Ok(spans)
}

/// Parses the numbers that follow the word which ends at `start`.
pub(super) fn read_numbers(bytes: &[u8], start: usize, vector: &mut [f32]) -> Parsed<()> {
    for (index, (value, field)) in vector.iter_mut().zip(split(&bytes[start..])).enumerate() {
        *value = parse_as(field).ok_or_else(|| {
            let (line, shown) = (line_number(bytes, start), field[..field.len().min(40)].escape_ascii());
            format!("value {} on line {line} is '{shown}', which is not a number", index + 1)
        })?;
    }
    Ok(())
}

fn is_blank(byte: u8) -> bool {
    (byte == b' ') | (byte == b'\t') | (byte == b'\r') | (byte == b'\n')
}

fn split(line: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    line.split(|&byte| is_blank(byte)).filter(|field| !field.is_empty())
}

/// `split(line).count()` for a line that is not empty, in a form that the compiler vectorises.
fn count_fields(line: &[u8]) -> usize {
    let starts_in = |(before, here): (&[u8], &[u8])| {
        usize::from(
            before.iter().zip(here).map(|(&a, &b)| u8::from(is_blank(a) & !is_blank(b))).fold(0, u8::wrapping_add),
        )
    };
    usize::from(!is_blank(line[0])) + line.chunks(256).zip(line[1..].chunks(256)).map(starts_in).sum::<usize>()
}

/// The lines from `start` on that are not blank.
fn lines(bytes: &[u8], start: usize) -> impl Iterator<Item = Range<usize>> {
    let ends = memchr::memchr_iter(b'\n', &bytes[start..]).map(move |end| start + end).chain([bytes.len()]);
    let all = ends.scan(start, |start, end| Some(std::mem::replace(start, end + 1)..end));
    all.filter(|line| !bytes[line.clone()].iter().all(|&byte| is_blank(byte)))
}

fn line_number(bytes: &[u8], at: usize) -> usize {
    1 + memchr::memchr_iter(b'\n', &bytes[..at]).count()
}

fn parse_as<T: std::str::FromStr>(field: &[u8]) -> Option<T> {
    str::from_utf8(field).ok()?.parse().ok()
}

pub(crate) fn write_row(out: &mut dyn Write, row: &[f32]) -> io::Result<()> {
    if cfg!(target_endian = "little") {
        out.write_all(bytemuck::cast_slice(row))
    } else {
        row.iter().try_for_each(|value| out.write_all(&value.to_le_bytes()))
    }
}

/// Writes word2vec's binary format.
pub(crate) fn write_word2vec<'a>(
    out: &mut dyn Write,
    dimensions: usize,
    records: impl ExactSizeIterator<Item = (&'a [u8], &'a [f32])>,
) -> io::Result<()> {
    writeln!(out, "{} {dimensions}", records.len())?;
    for (word, vector) in records {
        out.write_all(word)?;
        out.write_all(b" ")?;
        write_row(out, vector)?;
        out.write_all(b"\n")?;
    }
    Ok(())
}
