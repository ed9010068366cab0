//! Every word's direction rounded to 8 bits, so that a search reads a quarter of the bytes, in order, and no subwords.
//!
//! A block holds 64 rows: their rounding steps as f32, then their codes, dimension by dimension. A row without a
//! direction has the step NaN. In a cache file the blocks follow a stamp, which ties it to one state of one vector file.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use atomic_write_file::AtomicWriteFile;
use rayon::prelude::*;

use super::{Mapped, Vectors};
use crate::backend::cpu::words::BLOCK_ROWS;
use crate::error::{Error, Result};
use crate::fingerprint::fingerprint;

const STEP_BYTES: usize = 4 * BLOCK_ROWS;
/// A fingerprint fills a cache line, so that the blocks after it start on one.
const STAMP_BYTES: usize = 64;
/// Changes with the layout, which makes old cache files stale.
const LAYOUT: u32 = 1;
/// How much is built between two writes.
const BATCH_BYTES: usize = 16 << 20;

#[derive(Debug)]
pub(super) enum Index {
    InMemory(Vec<u8>),
    Cached(Mapped),
}

fn block_bytes(dimensions: usize) -> usize {
    STEP_BYTES + dimensions * BLOCK_ROWS
}

impl Index {
    pub fn bytes(vectors: &Vectors, rows: usize) -> usize {
        rows.div_ceil(BLOCK_ROWS) * block_bytes(vectors.dimensions())
    }

    /// Of the first `rows` rows.
    pub fn in_memory(vectors: &Vectors, rows: usize) -> Result<Self> {
        let size = Self::bytes(vectors, rows);
        let mut blocks = bytemuck::try_zeroed_vec(size)
            .map_err(|()| Error::Data(format!("an index of {rows} words does not fit in memory")))?;
        vectors.reading_all(|| fill(vectors, 0..rows, &mut blocks))?;
        Ok(Self::InMemory(blocks))
    }

    /// The index in `folder`, which is built unless it is there and current.
    pub fn cached(vectors: &Vectors, folder: &Path, progress: &mut dyn FnMut(usize)) -> Result<Self> {
        let source = fs::canonicalize(vectors.path()).map_err(Error::io("read", vectors.path()))?;
        let changed = source.metadata().and_then(|file| file.modified()).map_err(Error::io("read", &source))?;
        let stamp = fingerprint(format!("{LAYOUT} {changed:?} {}", vectors.fingerprint()).as_bytes()).into_bytes();
        // Named after the path alone, so that a new state replaces the old one.
        let path = folder.join(fingerprint(source.as_os_str().as_encoded_bytes()));

        let size = STAMP_BYTES + Self::bytes(vectors, vectors.len());
        let current = || Mapped::open(&path).ok().filter(|file| file.len() == size && file.starts_with(&stamp));
        if let Some(file) = current() {
            return Ok(Self::Cached(file));
        }
        fs::create_dir_all(folder).map_err(Error::io("create", folder))?;
        vectors.reading_all(|| build(vectors, &path, &stamp, progress))?;
        let replaced = || Error::io("read", &path)(io::Error::other("another process has replaced it"));
        current().map(Self::Cached).ok_or_else(replaced)
    }

    /// The steps and the codes of a block.
    pub fn block(&self, block: usize, dimensions: usize) -> ([f32; BLOCK_ROWS], &[[i8; BLOCK_ROWS]]) {
        let blocks = match self {
            Self::InMemory(blocks) => blocks,
            Self::Cached(file) => &file[STAMP_BYTES..],
        };
        let (steps, codes) = blocks[block * block_bytes(dimensions)..][..block_bytes(dimensions)].split_at(STEP_BYTES);
        (bytemuck::pod_read_unaligned(steps), bytemuck::cast_slice(codes))
    }
}

fn build(vectors: &Vectors, path: &Path, stamp: &[u8], progress: &mut dyn FnMut(usize)) -> Result<()> {
    let mut file = AtomicWriteFile::open(path).map_err(Error::io("write", path))?;
    file.write_all(stamp).map_err(Error::io("write", path))?;
    let (batch_rows, mut blocks) = (BATCH_BYTES / block_bytes(vectors.dimensions()) * BLOCK_ROWS, Vec::new());
    for start in (0..vectors.len()).step_by(batch_rows) {
        progress(start);
        let rows = start..vectors.len().min(start + batch_rows);
        blocks.resize(Index::bytes(vectors, rows.len()), 0);
        fill(vectors, rows, &mut blocks)?;
        file.write_all(&blocks).map_err(Error::io("write", path))?;
    }
    file.commit().map_err(Error::io("write", path))
}

fn fill(vectors: &Vectors, rows: std::ops::Range<usize>, blocks: &mut [u8]) -> Result<()> {
    blocks.par_chunks_mut(block_bytes(vectors.dimensions())).enumerate().try_for_each(|(block, bytes)| {
        let (stored_steps, codes) = bytes.split_at_mut(STEP_BYTES);
        let (mut steps, mut vector) = ([f32::NAN; BLOCK_ROWS], vec![0.0; vectors.dimensions()]);
        for (place, row) in rows.clone().skip(block * BLOCK_ROWS).take(BLOCK_ROWS).enumerate() {
            vectors.read_row(row, &mut vector)?;
            if vectors.normalize(&mut vector) {
                steps[place] = vectors.kernels.quantize(&vector, bytemuck::cast_slice_mut(codes), place);
            }
        }
        stored_steps.copy_from_slice(bytemuck::cast_slice(&steps));
        Ok(())
    })
}
