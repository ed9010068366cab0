//! Reading the files that `tests/fixtures/make.py` wrote.

use std::path::PathBuf;

use refrain::nn::Snapshot;
use safetensors::SafeTensors;
use serde::de::DeserializeOwned;

/// Relative to the repository, so that a built test also runs on another machine.
pub fn path(name: &str) -> PathBuf {
    format!("tests/fixtures/{name}.safetensors").into()
}

/// A record of training, whose tensors are all f32.
pub struct Fixture {
    tensors: Snapshot,
    settings: serde_json::Value,
}

impl Fixture {
    pub fn read(name: &str) -> Self {
        let bytes = std::fs::read(path(name)).unwrap();
        let (file, (_, header)) =
            (SafeTensors::deserialize(&bytes).unwrap(), SafeTensors::read_metadata(&bytes).unwrap());
        let tensors = file
            .iter()
            .map(|(name, view)| (name.to_owned(), (view.shape().to_vec(), bytemuck::pod_collect_to_vec(view.data()))));
        let settings = serde_json::from_str(&header.metadata().as_ref().unwrap()["settings"]).unwrap();
        Self { tensors: tensors.collect(), settings }
    }

    pub fn setting<T: DeserializeOwned>(&self, key: &str) -> T {
        serde_json::from_value(self.settings[key].clone()).unwrap()
    }

    pub fn shape(&self, name: &str) -> &[usize] {
        &self.tensors[name].0
    }

    pub fn values(&self, name: &str) -> &[f32] {
        &self.tensors[name].1
    }

    pub fn ids(&self, name: &str) -> Vec<u32> {
        self.values(name).iter().map(|&id| id as u32).collect()
    }

    /// The tensors whose names start with `prefix`, without it.
    pub fn weights(&self, prefix: &str) -> Snapshot {
        let own = |(name, tensor): (&String, &_)| Some((name.strip_prefix(prefix)?.to_owned(), Clone::clone(tensor)));
        self.tensors.iter().filter_map(own).collect()
    }
}
