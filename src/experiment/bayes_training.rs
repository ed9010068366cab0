//! A `naive-bayes` run from its request to its result.

use std::time::Instant;

use indicatif::HumanCount;
use serde_json::json;

use super::classifier::linear_logits;
use super::classifier_files::{self, Labelled, describe_parts};
use super::folder::{METRICS, RECIPE};
use super::recipe::Settings;
use super::records::{BayesResult, Finished};
use super::report::{Reporter, Showcase};
use super::setup::{Request, Role, Setup};
use super::shelf::{INPUTS, ROWS};
use super::{BayesRecipe, Event, Outcome};
use crate::backend::Precision;
use crate::data::Rows;
use crate::error::Result;
use crate::models::classifier::{Features, fit_bayes};

pub(super) fn train(
    request: &Request,
    role: Role,
    base: BayesRecipe,
    listen: &mut dyn FnMut(Event),
) -> Result<Outcome> {
    request.refuse_loop_options("naive Bayes models")?;
    let (began, setup) = (Instant::now(), Setup::new(request, role, base)?);
    let recipe = setup.recipe.clone();
    let mut read = || setup.read_labelled((&recipe.text, &recipe.data, recipe.train.seed), listen);
    if let Some(outcome) = setup.finished(Finished::Bayes, &mut read)? {
        return Ok(outcome);
    }
    let Labelled { parts, card, sha256 } = read()?;
    let features = setup.shared(&[ROWS, INPUTS], || Features::fit(&recipe.features, &parts.train.texts))?;
    let (linear, alpha) = fit_bayes(&features, [&parts.train, &parts.valid], card.labels.len(), recipe.model.alpha)?;

    let skips_test = setup.role.skips_test;
    let (folder, model) = (setup.into_folder(Precision::F32, sha256)?, (features, linear));
    let store = || {
        folder.write(RECIPE, recipe.stored())?;
        classifier_files::write(&folder, (&card, &parts.test), None, Some(&model))
    };
    let score = |rows: &Rows| {
        linear_logits(Some(&model), &rows.texts, card.labels.len()).scores(&rows.classes, &card.labels, card.majority)
    };
    let (stored, (valid, test)) =
        rayon::join(store, || (score(&parts.valid), (!skips_test).then(|| score(&parts.test))));
    let (seconds, features, valid) = (stored.map(|()| began.elapsed().as_secs_f64())?, model.0.len(), valid?);
    let only_epoch =
        json!({"epoch": 1, "valid_loss": valid.loss, "valid_accuracy": valid.accuracy, "seconds": seconds});
    folder.write_json_lines(METRICS, [only_epoch])?;

    let reporter = Reporter {
        folder: &folder,
        data: &describe_parts(&parts, &card, parts.train.len()),
        model: &format!("naive Bayes on {} n-grams, alpha {alpha}", HumanCount(features as u64)),
        showcase: &|_| Showcase::Classes("validation", valid.clone()),
    };
    let result = test.transpose()?.map(|test| BayesResult {
        device: "cpu".into(),
        seconds,
        features,
        alpha,
        valid: valid.clone(),
        test,
    });
    result.as_ref().map_or_else(|| reporter.refresh(false), |result| reporter.finish(result))?;
    Ok(Outcome { run: folder.0.clone(), result: result.map(Finished::Bayes) })
}
