//! Turning a request to train into its settings and its text, checked against the run that it resumes or starts from.

use std::any::Any;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::de::DeserializeOwned;

use super::folder::{CHECKPOINT, Folder, LockedFolder, MANIFEST, RECIPE, RESULT, WEIGHTS};
use super::keys::Keys;
use super::origin::Origin;
use super::recipe::{Settings, VECTOR_PATH};
use super::records::{FORMAT, Finished, Manifest};
use super::shelf::Shelf;
use super::{BuiltInRecipe, Outcome, Run};
use crate::backend::comm::Job;
use crate::backend::{Device, DeviceChoice, DeviceOptions, Precision};
use crate::data::{self, Columns, Parts, Source};
use crate::error::{Error, Result};
use crate::text::Encoding;

/// Where a run goes unless told.
pub(super) const RUNS: &str = "runs";

/// What to train, on what, and where to keep it.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// A built-in recipe's name, or a recipe file.
    pub recipe: PathBuf,
    /// Changes to it, as `KEY=VALUE`.
    pub settings: Vec<String>,
    /// Where the text is. By default it trains on [`Source::BuiltIn`], and cuts the other parts from the training text.
    pub sources: Parts<Option<Source>>,
    /// The encoding of files without a byte-order mark; detected if `None`.
    pub encoding: Option<Encoding>,
    /// Where labelled text has its texts and labels.
    pub columns: Columns,
    /// The run's folder; by default a fresh one under `runs/`.
    pub out: Option<PathBuf>,
    /// Goes on with the run in `out`, if there is one. What the request leaves out is then taken from that run.
    pub resume: bool,
    /// A run whose best weights and vocabulary to start from.
    pub init: Option<PathBuf>,
    /// Where to train.
    pub device: DeviceOptions,
    /// The processes that train together. All but the leader use only `device` of this request.
    pub job: Job,
}

/// How a run takes part in a search; by default not at all.
#[derive(Clone, Default)]
pub(super) struct Role {
    pub shelf: Option<Arc<Shelf>>,
    /// It ends without a result, and can be resumed to get one.
    pub skips_test: bool,
}

/// A run that is being resumed.
pub(super) struct Earlier<R> {
    pub folder: LockedFolder,
    pub manifest: Manifest,
    /// `None` if it was killed before it stored one.
    pub recipe: Option<R>,
}

/// A request with its gaps filled and its settings checked.
pub(super) struct Setup<R> {
    pub request: Request,
    pub role: Role,
    pub recipe: R,
    pub earlier: Option<Earlier<R>>,
    pub init: Option<Run<R>>,
    /// Whether the request itself says where any data is.
    names_data: bool,
    /// For the manifest of a new run.
    pub devices: usize,
}

impl<R: Settings> Setup<R> {
    /// `base` is the recipe that the request names.
    pub fn new(request: &Request, role: Role, mut base: R) -> Result<Self> {
        let (names_data, mut request) = (request.sources != Parts::default(), request.clone());
        let earlier = find_earlier::<R>(&request)?;
        if let Some(Earlier { folder, manifest, recipe }) = &earlier {
            request.take_defaults_from(manifest)?;
            if folder.has(CHECKPOINT) || folder.has(WEIGHTS) {
                request.init = None;
            }
            if let Some(recipe) = recipe.as_ref().filter(|_| request.names_the_built_in_of(manifest)) {
                base = recipe.clone();
            }
        }
        let init = request.init.as_ref().map(|path| Run::open_any(path)?.of_kind::<R>()).transpose()?;
        if let Some(init) = init.as_ref().filter(|init| request.names_the_built_in_of(&init.manifest)) {
            let (own, theirs) = (base.keys(), init.recipe().keys());
            let shape = own.differences(&theirs).filter(|(key, ..)| R::fixes_weights(key));
            base = base.assigned(&shape.map(|(key, _, value)| format!("{key}={value}")).collect::<Vec<_>>())?;
        }

        let recipe = base.assigned(&request.settings)?;
        if let Some(init) = &init {
            let rule = format!("--init needs a model of the same shape as {}", init.path().display());
            refuse_changes(&rule, &init.recipe().keys(), &recipe.keys(), |key| key == "kind" || R::fixes_weights(key))?;
        }
        if let Some(stored) = earlier.as_ref().and_then(|earlier| earlier.recipe.as_ref()) {
            let is_fixed = |key: &str| key != "train.epochs" || recipe.epochs() < stored.epochs();
            refuse_changes(
                "--resume can change no setting but to add epochs",
                &stored.keys(),
                &recipe.keys(),
                is_fixed,
            )?;
        }
        Ok(Self { request, role, recipe, earlier, init, names_data, devices: 1 })
    }

    /// What `make` gives, or gave another trial whose settings for these `stages` were the same.
    pub fn shared<T: Any + Clone + Send>(&self, stages: &[&[&str]], make: impl FnOnce() -> Result<T>) -> Result<T> {
        match &self.role.shelf {
            Some(shelf) => shelf.get((&self.recipe.keys(), stages), make),
            None => make(),
        }
    }

    /// The text of `recipe.toml`. A vector file's URL that holds a password or token gives way to its local copy.
    pub fn recipe_to_store(&self) -> Result<String> {
        let typed = self.recipe.keys().get(VECTOR_PATH).and_then(toml::Value::as_str).map(OsString::from);
        let url = typed.map(Source::from).filter(|source| matches!(source, Source::Url(_)));
        let copy = url.map(|url| format!("{VECTOR_PATH}={}", toml::Value::from(url.for_the_record().to_string())));
        self.recipe.assigned(copy.as_slice()).map(|recipe| recipe.stored())
    }

    /// The result of the run to resume, if that has nothing left to do. Data that is named must still be the run's,
    /// which `read_data` checks; data that is not need not exist any more.
    pub fn finished<T: DeserializeOwned, D>(
        &self,
        kind: fn(T) -> Finished,
        read_data: impl FnOnce() -> Result<D>,
    ) -> Result<Option<Outcome>> {
        let is_done =
            |earlier: &&Earlier<R>| earlier.recipe.as_ref() == Some(&self.recipe) && earlier.folder.has(RESULT);
        let Some(Earlier { folder, .. }) = self.earlier.as_ref().filter(is_done) else { return Ok(None) };
        self.names_data.then(read_data).transpose()?;
        Ok(Some(Outcome { run: folder.0.clone(), result: Some(kind(folder.read_json(RESULT)?)) }))
    }

    /// Refuses to resume a run on other text.
    pub fn ensure_same_text(&self, sha256: &Parts<String>) -> Result<()> {
        if let Some(Earlier { folder, manifest, .. }) = &self.earlier
            && let Some(((part, _), _)) = sha256.named().iter().zip(manifest.sha256.named()).find(|(a, b)| **a != *b)
        {
            return Err(Error::Usage(format!(
                "the {part} text has changed since {} was started; give it the same data, or start a new run",
                folder.0.display()
            )));
        }
        Ok(())
    }

    /// The folder to train in, with its manifest. Nothing is created before this.
    pub fn into_folder(self, precision: Precision, sha256: Parts<String>) -> Result<LockedFolder> {
        let Self { request, earlier, devices, .. } = self;
        let folder = match (earlier, request.out) {
            (Some(earlier), _) => return Ok(earlier.folder),
            (None, Some(out)) => LockedFolder::lock(Folder(out))?,
            (None, None) => {
                LockedFolder::fresh(Path::new(RUNS), &request.recipe.file_stem().unwrap_or_default().to_string_lossy())?
            }
        };
        // Again, as another process may have come and gone since.
        folder.ensure_unused()?;
        let mut sources = request.sources.map(|source| source.as_ref().map(Source::for_the_record));
        sources.train.get_or_insert(Source::BuiltIn);
        let manifest = Manifest {
            format: FORMAT,
            refrain: env!("CARGO_PKG_VERSION").into(),
            recipe: request.recipe.to_string_lossy().into(),
            precision,
            sources,
            encoding: request.encoding.map(|encoding| encoding.to_string()),
            columns: Columns { names: request.columns.names.as_deref().map(data::lasting_path), ..request.columns },
            sha256,
            init: request.init.as_deref().map(data::lasting_path),
            devices,
            origin: Origin::now(),
        };
        folder.write_json(MANIFEST, &manifest)?;
        Ok(folder)
    }
}

impl Request {
    /// Refuses what has no meaning for a model that does not go through the training loop.
    pub(super) fn refuse_loop_options(&self, model: &str) -> Result<()> {
        let Self { init, device, job, .. } = self;
        let refusals = [
            (job.processes() > 1, "train in one process; start it without mpirun or srun"),
            (init.is_some(), "cannot start from another run with --init"),
            (!matches!(device.choice, DeviceChoice::Auto | DeviceChoice::Cpu), "train only on the CPU"),
            (device.precision == Some(Precision::Mixed), "train only in f32"),
            (device.profile, "have no kernels to --profile"),
        ];
        let refusal = refusals.into_iter().find(|&(applies, _)| applies);
        refusal.map_or(Ok(()), |(_, reason)| Err(Error::Usage(format!("{model} {reason}"))))
    }

    fn names_the_built_in_of(&self, manifest: &Manifest) -> bool {
        self.recipe.as_os_str() == manifest.recipe.as_str() && BuiltInRecipe::named(&manifest.recipe).is_some()
    }

    fn take_defaults_from(&mut self, manifest: &Manifest) -> Result<()> {
        let stored = manifest.precision;
        // A device without 16-bit products answers a request for mixed with f32, and did so when the run began.
        if let Some(asked) = self.device.precision.filter(|&asked| asked != stored)
            && Device::open(&DeviceOptions { choice: self.device.choice.first(), ..self.device.clone() })?.precision()
                != stored
        {
            return Err(Error::Usage(format!("--resume cannot change the precision from {stored} to {asked}")));
        }
        self.device.precision = Some(stored);
        let (Parts { train, valid, test }, sources) = (std::mem::take(&mut self.sources), manifest.sources.clone());
        self.sources =
            Parts { train: train.or(sources.train), valid: valid.or(sources.valid), test: test.or(sources.test) };
        self.encoding = self.encoding.or(manifest.encoding.as_deref().and_then(|name| name.parse().ok()));
        let (Columns { text, label, names }, stored) = (std::mem::take(&mut self.columns), manifest.columns.clone());
        self.columns =
            Columns { text: text.or(stored.text), label: label.or(stored.label), names: names.or(stored.names) };
        self.init.clone_from(&manifest.init);
        Ok(())
    }
}

/// Locks the run to resume, or checks that a new one would replace nothing.
fn find_earlier<R: Settings>(request: &Request) -> Result<Option<Earlier<R>>> {
    let Some(folder) = request.out.clone().map(Folder) else {
        return if request.resume { Err(Error::Usage("--resume needs --out RUN".into())) } else { Ok(None) };
    };
    if !(request.resume && Folder::is_run(&folder.0)) {
        return folder.ensure_unused().map(|()| None);
    }
    let manifest = folder.manifest()?;
    let folder = LockedFolder::lock(folder)?;
    let got_going = [RECIPE, CHECKPOINT, WEIGHTS].iter().any(|name| folder.has(name));
    let other_kind = || {
        Error::Usage(format!("--resume cannot change the kind: {} does not train {}", folder.0.display(), R::TRAINS))
    };
    let recipe = got_going.then(|| R::of(folder.recipe()?).ok_or_else(other_kind)).transpose()?;
    Ok(Some(Earlier { folder, manifest, recipe }))
}

pub(super) fn refuse_changes(rule: &str, stored: &Keys, asked: &Keys, is_fixed: impl Fn(&str) -> bool) -> Result<()> {
    let changes = stored.differences(asked).filter(|&(key, ..)| key != VECTOR_PATH && is_fixed(key));
    let changes: Vec<_> = changes.map(|(key, old, new)| format!("{key} is {old} in the run, not {new}")).collect();
    if changes.is_empty() { Ok(()) } else { Err(Error::Usage(format!("{rule}: {}", changes.join("; ")))) }
}
