//! Reading lists of scored word pairs and of analogy questions.

use super::Parsed;

#[derive(Debug, PartialEq)]
pub(super) enum List<'a> {
    Pairs(Vec<([&'a str; 2], f64)>),
    /// Named sections of questions.
    Analogies(Vec<(&'a str, Vec<[&'a str; 4]>)>),
}

/// The first of a tab, a semicolon and a comma that parts the line into three or more fields; else spaces.
fn fields(line: &str) -> Vec<&str> {
    let parted_by = |separator: char| line.split(separator).collect::<Vec<_>>();
    let parts = ['\t', ';', ','].into_iter().map(parted_by).find(|parts| parts.len() >= 3);
    let parts = parts.unwrap_or_else(|| line.split_ascii_whitespace().collect());
    parts.into_iter().map(|field| field.trim().trim_matches('"')).filter(|field| !field.is_empty()).collect()
}

fn pair<'a>(fields: &[&'a str]) -> Option<([&'a str; 2], f64)> {
    let &[first, second, score] = fields else { return None };
    Some(([first, second], score.parse().ok().filter(|score: &f64| score.is_finite())?))
}

pub(super) fn parse(text: &str) -> Parsed<List<'_>> {
    let all = text
        .lines()
        .flat_map(|line| line.split('\r'))
        .zip(1..)
        .map(|(line, number)| (number, line.trim(), fields(line)));
    let is_comment = |line: &str| line.trim_start_matches('"').starts_with('#');
    let lines: Vec<_> = all.filter(|(_, line, fields)| !fields.is_empty() && !is_comment(line)).collect();
    let refusal = |number: usize, line: &str, expected: &str| {
        format!("line {number} is '{}', but must be {expected}", line.chars().take(80).collect::<String>())
    };
    // Any other first line is data, so that a bad score there is not passed over.
    let is_heading =
        |fields: &[&str]| fields.len() == 3 && pair(fields).is_none() && fields[0].to_lowercase().starts_with("word");
    let has_heading = lines.len() > 1 && is_heading(&lines[0].2);
    if has_heading || lines.iter().take(2).any(|(.., fields)| pair(fields).is_some()) {
        let pairs = lines.iter().skip(has_heading.into());
        let pairs = pairs
            .map(|(number, line, fields)| pair(fields).ok_or_else(|| refusal(*number, line, "two words and a number")));
        return pairs.collect::<Parsed<_>>().map(List::Pairs);
    }
    let mut sections = vec![("", Vec::new())];
    for (number, line, fields) in lines {
        if let Some(name) = line.strip_prefix(':') {
            sections.push((name.trim(), Vec::new()));
            continue;
        }
        let expected = "four words (an analogy), or two words and a number in a list of pairs";
        let question = <[&str; 4]>::try_from(fields)
            .ok()
            .filter(|words| words.iter().all(|word| word.parse::<f64>().is_err() || !word.contains('.')));
        sections
            .last_mut()
            .expect("there is a section")
            .1
            .push(question.ok_or_else(|| refusal(number, line, expected))?);
    }
    sections.retain(|(_, questions)| !questions.is_empty());
    if sections.is_empty() { Err("there are no word pairs or analogies".into()) } else { Ok(List::Analogies(sections)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pairs_are_read_however_they_are_parted() {
        let forms = [
            "# a comment\nold\tnew\t1.5\ncat\tdog\t7\n",
            "Word 1,Word 2,Human (mean)\r\nold,new,1.5\r\n\r\n\"cat\",\"dog\",7,\r\n",
            "old;new;1.5\r;;\rcat; dog ;7",
            "old new  1.5\ncat dog 7.0\n",
        ];
        for form in forms {
            assert_eq!(parse(form), Ok(List::Pairs(vec![(["old", "new"], 1.5), (["cat", "dog"], 7.0)])), "{form}");
        }
    }

    #[test]
    fn questions_fall_into_sections() {
        let sections = vec![("", vec![["a", "b", "c", "d"]]), ("plural", vec![["cat", "cats", "dog", "dogs"]])];
        assert_eq!(parse("a b c d\n: empty\n: plural\ncat cats dog dogs\n"), Ok(List::Analogies(sections)));
    }

    #[test]
    fn a_wrong_line_is_named() {
        let cases = [
            ("a b n/a\nc d 1", 1),
            ("a b 1\nc d nan", 2),
            ("Word 1;Word 2;Score\na;b;n/a\nc;d;1", 2),
            ("a\tb\t1,5\nc\td\t2", 1),
            (": s\n\na b c", 3),
            ("a b N 1.5", 1),
        ];
        for (text, line) in cases {
            assert!(parse(text).unwrap_err().starts_with(&format!("line {line} is")), "{text}");
        }
    }
}
