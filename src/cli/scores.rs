//! Scores, for people.

use indicatif::HumanCount;
use refrain::experiment::Scores;
use refrain::models::ClassScores;

use super::output::on_one_line;

/// A wider confusion matrix would not fit a screen; `--json` has it all the same.
const MOST_COLUMNS: usize = 30;

pub fn of_tokens(scores: &Scores) -> String {
    let &Scores { loss, accuracy, perplexity, tokens, unknown_tokens, .. } = scores;
    let (percent, tokens) = (100.0 * accuracy, HumanCount(tokens));
    let unknown = if unknown_tokens > 0 { format!(", {} unknown", HumanCount(unknown_tokens)) } else { String::new() };
    let perplexity = if perplexity < 1e6 { format!("{perplexity:.2}") } else { format!("{perplexity:.2e}") };
    format!("loss {loss:.4}  accuracy {percent:.2}%  perplexity {perplexity}  ({tokens} tokens{unknown})")
}

pub fn of_classes(scores: &ClassScores) -> String {
    let &ClassScores { loss, accuracy, macro_f1, majority_baseline, texts, .. } = scores;
    let (percent, baseline, texts) = (100.0 * accuracy, 100.0 * majority_baseline, HumanCount(texts));
    format!(
        "loss {loss:.4}  accuracy {percent:.2}%  macro-F1 {macro_f1:.4}  ({texts} texts; majority baseline {baseline:.2}%)"
    )
}

/// A row for each true class, with its row of the confusion matrix. Labels come last, as their widths are unknown.
pub fn by_class(ClassScores { classes, confusion, texts, .. }: &ClassScores) -> String {
    let (width, shown) =
        (texts.to_string().len().max(2) + 1, if classes.len() > MOST_COLUMNS { 0 } else { classes.len() });
    let columns = |values: &mut dyn Iterator<Item = u64>| {
        values.take(shown).map(|value| format!("{value:width$}")).collect::<String>()
    };
    let mut table = match shown {
        0 => String::new(),
        _ => format!("{:40}predicted as class\n", ""),
    };
    table += &format!("class  precision  recall     F1   texts{}  label", columns(&mut (1..)));
    for (number, (class, row)) in (1..).zip(classes.iter().zip(confusion)) {
        let (counts, label) = (columns(&mut row.iter().copied()), on_one_line(&class.label));
        table += &format!(
            "\n{number:5}{:11.3}{:8.3}{:7.3}{:8}{counts}  {label}",
            class.precision, class.recall, class.f1, class.texts
        );
    }
    table
}
