//! A run's report as one HTML page. The templates escape all that is not marked as markup.

use indicatif::HumanCount;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::Showcase;
use crate::experiment::folder::Folder;
use crate::experiment::summary::{Status, Summary};
use crate::models::ClassScores;
use crate::text::visible;

/// A report can neither run scripts nor fetch anything.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:";

pub(super) fn document(title: &str, is_changing: bool, body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                @if is_changing { meta http-equiv="refresh" content="15"; }
                link rel="icon" href="data:,";
                title { (title) " · refrain" }
                style { (PreEscaped(include_str!("report.css"))) }
            }
            body { main { h1 { (title) } (body) } }
        }
    };
    page.into_string()
}

/// A chart from [`plot`](crate::experiment::plot), which escapes its own labels.
pub(super) fn figure(svg: &str) -> Markup {
    html! { figure { (PreEscaped(svg)) } }
}

pub(super) struct Page<'a> {
    pub summary: &'a Summary,
    pub facts: [(&'a str, &'a str); 2],
    pub tensors: Vec<(String, Vec<usize>)>,
    pub curves: Vec<&'a str>,
    pub confusion: Option<&'a str>,
    pub showcase: &'a Showcase,
    pub is_training: bool,
}

impl Page<'_> {
    pub fn to_html(&self) -> String {
        let Summary { run, recipe, data, status, epochs, seconds, settings, manifest, .. } = self.summary;
        let state = match (status, self.is_training) {
            (Status::Finished, _) => "Finished",
            (_, true) => "Still training when this page was written",
            (_, false) => "Stopped without scoring the test part",
        };
        let body = html! {
            p.lead { (state) ", after " (epochs) @if *epochs == 1 { " epoch" } @else { " epochs" } (format!(" and {seconds:.1} s.")) }
            (self.scores())
            @if !self.curves.is_empty() {
                h2 { "Learning curves" }
                div.pair { @for svg in &self.curves { (figure(svg)) } }
            }
            @match self.showcase {
                Showcase::Nothing => {}
                Showcase::Samples(samples) => {
                    h2 { "Samples" }
                    div.samples { @for (temperature, text) in samples {
                        section { h3 { "Temperature " (temperature) } p.sample { (text) } }
                    } }
                }
                Showcase::Classes(_, scores) => {
                    h2 { "Classes" }
                    div.pair { @if let Some(svg) = self.confusion { (figure(svg)) } (by_class(scores)) }
                }
            }
            div.pair {
                section {
                    h2 { "Model" }
                    dl {
                        dt { "Recipe" } dd { (recipe) }
                        dt { "Source" } dd { (data) }
                        @for (name, fact) in self.facts { dt { (name) } dd { (fact) } }
                        dt { "Precision" } dd { (manifest.precision) }
                        @if let Some(commit) = &manifest.origin.commit { dt { "Commit" } dd { (commit) } }
                    }
                    @if !self.tensors.is_empty() { (self.tensor_table()) }
                }
                section {
                    h2 { "Settings" }
                    div.table { table { @for key in settings.keys() {
                        tr { td { code { (key) } } td { (self.summary.setting(key).unwrap_or_default()) } }
                    } } }
                }
            }
        };
        document(&Folder(run.clone()).name(), self.is_training, body)
    }

    fn scores(&self) -> Markup {
        let Summary { best_epoch, valid, test, .. } = self.summary;
        html! { div.tiles {
            @if let Some(epoch) = best_epoch { div { b { (epoch) } "best epoch" } }
            @for (part, figures) in [("validation", valid), ("test", test)] {
                @for (name, value) in figures.iter().flat_map(|figures| figures.named()) {
                    div { b { (shown(name, value)) } (part) " " (name.replace("_f1", "-F1")) }
                }
            }
        } }
    }

    fn tensor_table(&self) -> Markup {
        let values = |shape: &[usize]| shape.iter().product::<usize>() as u64;
        html! { div.table { table {
            tr { th { "tensor" } th { "shape" } th { "values" } }
            @for (name, shape) in &self.tensors {
                tr { td { code { (name) } } td { (format!("{shape:?}")) } td { (HumanCount(values(shape))) } }
            }
            tr { th { "all" } th {} th { (HumanCount(self.tensors.iter().map(|(_, shape)| values(shape)).sum())) } }
        } } }
    }
}

pub(super) fn shown(figure: &str, value: f64) -> String {
    match figure {
        "accuracy" => format!("{:.2}%", 100.0 * value),
        "perplexity" if value >= 1e6 => format!("{value:.2e}"),
        "perplexity" => format!("{value:.2}"),
        _ => format!("{value:.4}"),
    }
}

fn by_class(scores: &ClassScores) -> Markup {
    html! { div.table { table {
        tr { th { "label" } th { "precision" } th { "recall" } th { "F1" } th { "texts" } }
        @for class in &scores.classes { tr {
            td { (visible(&class.label)) }
            @for share in [class.precision, class.recall, class.f1] { td { (format!("{share:.3}")) } }
            td { (HumanCount(class.texts)) }
        } }
    } } }
}
