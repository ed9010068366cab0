//! Charts as SVG. Labels stay text, so the viewer's fonts draw emoji and every script.

use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};
use unicode_width::UnicodeWidthStr;

use crate::text::visible;

const FONT: &str = "sans-serif";
const INK: RGBColor = RGBColor(0x3b, 0x6e, 0xa5);
const GRID: RGBColor = RGBColor(0xe4, 0xe4, 0xe4);
/// For the first curves of a chart; the rest are grey and unnamed.
const PALETTE: [RGBColor; 8] = [
    INK,
    RGBColor(0xe0, 0x7b, 0x1f),
    RGBColor(0x2e, 0x9b, 0x6b),
    RGBColor(0xc8, 0x3e, 0x4d),
    RGBColor(0x8a, 0x5c, 0xc2),
    RGBColor(0x8c, 0x62, 0x3c),
    RGBColor(0x1f, 0xb0, 0xc8),
    RGBColor(0xd9, 0x6f, 0xb4),
];
const FAINT: RGBColor = RGBColor(0xc4, 0xc8, 0xce);
const WIDTH: u32 = 760;
const BAR_HEIGHT: u32 = 26;
const MAX_LABEL_CHARACTERS: usize = 36;

type Drawn = Result<(), DrawingAreaErrorKind<std::io::Error>>;

/// A chart of this `height` that `draw` fills.
fn chart(height: u32, title: &str, draw: impl FnOnce(&DrawingArea<SVGBackend, Shift>) -> Drawn) -> String {
    let mut svg = String::new();
    let page = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
    let drawn = page.fill(&WHITE).and_then(|()| draw(&page.margin(12, 8, 12, 30).titled(&visible(title), (FONT, 22))?));
    drawn.and_then(|()| page.present()).expect("writing to a string cannot fail");
    drop(page);
    svg
}

fn shorten(label: &str, characters: usize) -> String {
    let label = visible(label);
    label.char_indices().nth(characters).map_or(label.clone(), |(end, _)| format!("{}…", &label[..end]))
}

fn text(size: u32, side: HPos) -> TextStyle<'static> {
    TextStyle::from((FONT, size)).pos(Pos::new(side, VPos::Center))
}

/// A bar for each label, from the top down. `unit` says what is counted.
pub(super) fn bars(title: &str, unit: &str, bars: &[(String, usize)]) -> String {
    let labels: Vec<String> = bars.iter().map(|(label, _)| shorten(label, MAX_LABEL_CHARACTERS)).collect();
    let label_width = 16 + 8 * labels.iter().map(|label| label.width() as u32).max().unwrap_or(0).min(50);
    let (most, rows) = (bars.iter().map(|&(_, count)| count).max().unwrap_or(0), bars.len().max(1));
    chart(110 + BAR_HEIGHT * rows as u32, title, |area| {
        let mut axes = ChartBuilder::on(area)
            .margin_top(8)
            .margin_left(label_width)
            .x_label_area_size(44)
            .build_cartesian_2d(0..most + most / 8 + 1, 0.0..rows as f64)?;
        let mut mesh = axes.configure_mesh();
        mesh.disable_y_mesh().max_light_lines(1).light_line_style(TRANSPARENT).bold_line_style(GRID).x_labels(8);
        mesh.label_style((FONT, 15)).x_desc(unit).draw()?;
        for (index, (label, &(_, count))) in labels.iter().zip(bars).enumerate() {
            let middle = (rows - index) as f64 - 0.5;
            axes.draw_series([Rectangle::new([(0, middle - 0.38), (count, middle + 0.38)], INK.filled())])?;
            let (origin, end) = (axes.backend_coord(&(0, middle)), axes.backend_coord(&(count, middle)));
            let (left, top) = area.get_base_pixel();
            area.draw_text(label, &text(17, HPos::Right), (origin.0 - left - 8, origin.1 - top))?;
            area.draw_text(&count.to_string(), &text(17, HPos::Left), (end.0 - left + 6, end.1 - top))?;
        }
        Ok(())
    })
}

/// `counts[i]` things have a value from `i * step` up to the next. `axes` names the value and the things.
pub(super) fn histogram(title: &str, [value, things]: [&str; 2], step: usize, counts: &[usize]) -> String {
    let most = counts.iter().copied().max().unwrap_or(0);
    chart(420, title, |area| {
        let mut axes = ChartBuilder::on(area)
            .margin_top(8)
            .x_label_area_size(44)
            .y_label_area_size(76)
            .build_cartesian_2d(0..counts.len().max(1) * step, 0..most + most / 20 + 1)?;
        let mut mesh = axes.configure_mesh();
        mesh.disable_x_mesh().max_light_lines(1).light_line_style(TRANSPARENT).bold_line_style(GRID);
        mesh.label_style((FONT, 15)).x_desc(value).y_desc(things).draw()?;
        let bar = |(bin, &count): (usize, &usize)| {
            let mut bar = Rectangle::new([(bin * step, 0), ((bin + 1) * step, count)], INK.filled());
            bar.set_margin(0, 0, 1, 0);
            bar
        };
        axes.draw_series(counts.iter().enumerate().filter(|(_, count)| **count > 0).map(bar)).map(drop)
    })
}

/// A figure by epoch.
pub(super) struct Curve {
    pub name: String,
    pub points: Vec<(u64, f64)>,
}

/// The `best` epoch is marked with a line.
pub(super) fn curves(title: &str, curves: &[Curve], best: Option<u64>) -> String {
    let curves: Vec<&Curve> = curves.iter().filter(|curve| !curve.points.is_empty()).collect();
    let points = || curves.iter().flat_map(|curve| &curve.points);
    let last = points().map(|&(epoch, _)| epoch).max().unwrap_or(0).max(2);
    // Plotters cannot lay out an axis that is nearly as long as the largest float.
    let held = |value: f64| value.clamp(-1e12, 1e12);
    let [low, high] = [f64::min, f64::max].map(|pick| points().map(|point| held(point.1)).reduce(pick).unwrap_or(0.0));
    let margin = (0.05 * (high - low)).max(1e-4 * high.abs().max(1.0));
    chart(440, title, |area| {
        let (area, legend) = area.split_horizontally(WIDTH - 210);
        let mut axes = ChartBuilder::on(&area)
            .margin_top(8)
            .x_label_area_size(48)
            .y_label_area_size(64)
            .build_cartesian_2d(1..last, low - margin..high + margin)?;
        let mut mesh = axes.configure_mesh();
        mesh.max_light_lines(1).light_line_style(TRANSPARENT).bold_line_style(GRID).x_labels(10).y_labels(8);
        mesh.label_style((FONT, 18)).x_desc("epoch").draw()?;
        let mut named = Vec::from_iter(curves.iter().zip(PALETTE).map(|(curve, ink)| (shorten(&curve.name, 17), ink)));
        if let Some(best) = best {
            axes.draw_series([PathElement::new([(best, low - margin), (best, high + margin)], FAINT.stroke_width(3))])?;
            named.push((format!("best: epoch {best}"), FAINT));
        }
        for (index, curve) in curves.iter().enumerate().rev() {
            let (ink, width) = PALETTE.get(index).map_or((FAINT, 1), |&ink| (ink, 2));
            let points = Vec::from_iter(curve.points.iter().map(|&(epoch, value)| (epoch, held(value))));
            axes.draw_series(points.iter().filter(|_| last <= 40).map(|&at| Circle::new(at, width + 1, ink.filled())))?;
            axes.draw_series([PathElement::new(points, ink.stroke_width(width))])?;
        }
        for (top, (name, ink)) in (20..).step_by(26).zip(named) {
            legend.draw(&PathElement::new([(18, top), (40, top)], ink.stroke_width(3)))?;
            legend.draw_text(&name, &text(18, HPos::Left), (48, top))?;
        }
        Ok(())
    })
}

/// How the `total` texts of one class were labelled.
pub(super) struct MatrixRow<'a> {
    pub label: &'a str,
    pub total: u64,
    pub counts: Vec<u64>,
}

/// A confusion matrix, shaded by each cell's share of its row.
pub(super) fn matrix(title: &str, rows: &[MatrixRow]) -> String {
    let labels: Vec<String> = rows.iter().map(|row| shorten(row.label, 20)).collect();
    let widest = labels.iter().map(|label| label.width() as i32).max().unwrap_or(0).min(24);
    let (left, count) = (52 + 9 * widest, rows.len().max(1) as i32);
    let width = (WIDTH as i32 - 42 - left) / count;
    let (height, size) = (width.min(56), (width as u32 / 2).clamp(9, 19));
    // Labels that are too long for their columns are numbered.
    let is_numbered = 9 * widest > width;
    chart((120 + count * height) as u32, title, |area| {
        area.draw_text("predicted", &text(17, HPos::Center), (left + count * width / 2, 20))?;
        area.draw_text("true", &text(17, HPos::Right), (left - 8, 44))?;
        for ((at, row), label) in (0..).zip(rows).zip(&labels) {
            let (top, number) = (58 + at * height, (at + 1).to_string());
            let (head, side) = if is_numbered { (&number, &format!("{label}  {number}")) } else { (label, label) };
            area.draw_text(head, &text(size, HPos::Center), (left + at * width + width / 2, 44))?;
            area.draw_text(side, &text(size.max(15), HPos::Right), (left - 8, top + height / 2))?;
            for (x, &texts) in (left..).step_by(width as usize).zip(&row.counts) {
                let share = texts as f64 / row.total.max(1) as f64;
                let shade = INK.mix(0.04 + 0.96 * share).filled();
                area.draw(&Rectangle::new([(x, top), (x + width - 1, top + height - 1)], shade))?;
                let style = text(size, HPos::Center).color(if share > 0.65 { &WHITE } else { &BLACK });
                if texts > 0 {
                    area.draw_text(&texts.to_string(), &style, (x + width / 2, top + height / 2))?;
                }
            }
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn labels_are_escaped_text() {
        let labels = ["<script>&", "😍", "\u{fe0f}", "\x01"].map(|label| (label.to_owned(), 3));
        let svg = super::bars("a < b", "rows", &labels);
        for shown in ["a &lt; b", "&lt;script&gt;&amp;", "😍", "U+FE0F", "U+0001"] {
            assert!(svg.contains(&format!("\n{shown}\n</text>")), "{shown} is not in {svg}");
        }
    }

    #[test]
    fn any_finite_curve_can_be_drawn() {
        for points in [vec![], vec![(1, 0.0)], vec![(1, 1e30), (2, 1e30)], vec![(1, -f64::MAX), (900, f64::MAX)]] {
            assert!(super::curves("loss", &[super::Curve { name: "<b>".into(), points }], Some(1)).len() < 20_000);
        }
    }

    #[test]
    fn nothing_to_draw_gives_an_empty_chart() {
        for svg in [super::bars("none", "rows", &[]), super::histogram("none", ["tokens", "rows"], 1, &[0])] {
            assert!(svg.trim_end().ends_with("</svg>"));
        }
    }
}
