//! fastText's two kinds of matrix: plain f32, and product-quantized.

use crate::backend::cpu::words::WordKernels;
use crate::vectors::fields::Fields;
use crate::vectors::{MAX_DIMENSIONS, Parsed};

const CENTROIDS: usize = 256;

/// Where a matrix lies in its file. All of it has been checked to lie within.
#[derive(Debug)]
pub(super) enum Matrix {
    Dense { start: usize },
    Quantized { directions: Codes, norms: Option<Codes> },
}

/// Rows that are cut into parts, each stored as one byte that picks a centroid.
#[derive(Debug)]
pub(super) struct Codes {
    start: usize,
    centroids: usize,
    parts: usize,
    part_width: usize,
}

impl Matrix {
    /// Reads the matrix called `name`, which must have `rows` rows if that is given.
    pub fn parse(fields: &mut Fields, name: &str, quantized: bool, rows: Option<usize>, width: usize) -> Parsed<Self> {
        let has_norms = quantized && fields.flag(&format!("the norm flag of {name}"))?;
        let rows = fields.long(&format!("the row count of {name}"), rows.map_or(0..=u32::MAX as usize, |n| n..=n))?;
        fields.long(&format!("the column count of {name}"), width..=width)?;
        if !quantized {
            return Ok(Self::Dense { start: fields.skip(name, rows, 4 * width)?.start });
        }
        let size = fields.int(&format!("the code size of {name}"), 0..=i32::MAX as usize)?;
        let directions = Codes::parse(fields, name, size, rows, width)?;
        let norms = has_norms.then(|| Codes::parse(fields, &format!("the norms of {name}"), rows, rows, 1));
        Ok(Self::Quantized { directions, norms: norms.transpose()? })
    }

    /// Sets `mean` to the mean of `rows`, or to zero if there are none, rounding as fastText does.
    pub fn average(&self, bytes: &[u8], kernels: WordKernels, rows: &[usize], mean: &mut [f32]) {
        mean.fill(0.0);
        match self {
            Self::Dense { start } => kernels.add_rows(&bytes[*start..], rows, mean),
            Self::Quantized { directions, norms } => {
                for &row in rows {
                    let mut norm = [f32::from(norms.is_none())];
                    norms.iter().for_each(|norms| norms.add_row(bytes, row, 1.0, &mut norm));
                    directions.add_row(bytes, row, norm[0], mean);
                }
            }
        }
        let share = (1.0 / rows.len().max(1) as f64) as f32;
        mean.iter_mut().for_each(|value| *value *= share);
    }
}

impl Codes {
    fn parse(fields: &mut Fields, name: &str, size: usize, rows: usize, width: usize) -> Parsed<Self> {
        let start = fields.skip(&format!("the codes of {name}"), size, 1)?.start;
        fields.int(&format!("the quantizer's dim of {name}"), width..=width)?;
        let parts = fields.int(&format!("the quantizer's nsubq of {name}"), 1..=width)?;
        let part_width = fields.int(&format!("the quantizer's dsub of {name}"), 1..=MAX_DIMENSIONS)?;
        if parts != width.div_ceil(part_width) || size as u64 != rows as u64 * parts as u64 {
            return Err(format!(
                "the code size {size}, nsubq {parts} and dsub {part_width} of {name} do not fit its {rows} x {width}"
            ));
        }
        let last_width = width - (parts - 1) * part_width;
        fields.int(&format!("the quantizer's lastdsub of {name}"), last_width..=last_width)?;
        let centroids = fields.skip(&format!("the centroids of {name}"), CENTROIDS, 4 * width)?.start;
        Ok(Self { start, centroids, parts, part_width })
    }

    fn add_row(&self, bytes: &[u8], row: usize, factor: f32, sum: &mut [f32]) {
        let (centroids, _) = bytes[self.centroids..].as_chunks();
        let codes = &bytes[self.start + row * self.parts..];
        for (part, (sum, &code)) in sum.chunks_mut(self.part_width).zip(codes).enumerate() {
            let centroid = &centroids[part * CENTROIDS * self.part_width + usize::from(code) * sum.len()..];
            sum.iter_mut().zip(centroid).for_each(|(sum, &value)| *sum += factor * f32::from_le_bytes(value));
        }
    }
}
