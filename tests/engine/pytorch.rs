//! Agreement with PyTorch's numbers.

use refrain::models::LanguageModel;
use refrain::nn::{BatchNorm, Dense, Mode, Parameters, Recurrent, Snapshot};
use refrain::ops::State;
use refrain::train::{Batch, Field, Objective, Optimizer, Stepper};
use refrain::verify::check_reference;
use refrain::{Device, Precision, Tensor};
use safetensors::{Dtype, SafeTensors};

use crate::fixture::{self, Fixture};
use crate::{assert_close, by_precision, on_each_device};

on_each_device!(layers_and_gradients_agree, a_language_model_trains_alike, optimizers_and_batch_norm_train_alike);

fn layers_and_gradients_agree(device: &Device) {
    // With the outputs, each file has this many tensors to compare.
    for (name, tensors) in [("lstm", 10), ("lstm_ragged", 22), ("lstm_long", 8), ("gru", 8), ("gru_ragged", 20)] {
        let report = check_reference(&fixture::path(name), device, None).unwrap();
        assert!(report.passed, "{} {report:#?}", device.description());
        assert_eq!(report.cases[0].comparisons.len(), tensors, "{name}");
    }
}

#[test]
fn recurrent_weights_load_from_a_state_dict() {
    let (device, folder) = (Device::cpu().unwrap(), tempfile::tempdir().unwrap());
    for name in ["lstm", "gru", "lstm_ragged", "gru_ragged"] {
        let bytes = std::fs::read(fixture::path(name)).unwrap();
        let (file, path) = (SafeTensors::deserialize(&bytes).unwrap(), folder.path().join(name));
        let renamed = file.iter().map(|(name, view)| (format!("encoder.{name}"), view));
        std::fs::write(&path, safetensors::serialize(renamed, None).unwrap()).unwrap();
        let tensor = |name: &str| {
            let view = file.tensor(name).ok()?;
            let (doubles, longs) = (bytemuck::pod_collect_to_vec::<_, f64>, bytemuck::pod_collect_to_vec::<_, i64>);
            match view.dtype() {
                Dtype::I64 => Tensor::new(
                    &device,
                    view.shape(),
                    &Vec::from_iter(longs(view.data()).iter().map(|&value| value as u32)),
                ),
                Dtype::F64 => Tensor::new(
                    &device,
                    view.shape(),
                    &Vec::from_iter(doubles(view.data()).iter().map(|&value| value as f32)),
                ),
                _ => Tensor::new(&device, view.shape(), &bytemuck::pod_collect_to_vec::<_, f32>(view.data())),
            }
            .ok()
        };
        let mut parameters = Parameters::new(&device, 0);
        let refusal = Recurrent::load(parameters.scope("rnn"), &path, "").unwrap_err().to_string();
        assert!(refusal.contains("one with the prefix 'encoder.'"), "{refusal}");
        let stack = Recurrent::load(parameters.scope("rnn"), &path, "encoder.").unwrap();
        let state = tensor("h0").map(|h| State { h, c: tensor("c0") });
        let (output, _) = stack
            .forward(&tensor("input").unwrap(), tensor("lengths").as_ref(), state.as_ref(), &Mode::Inference)
            .unwrap();
        let [ours, theirs] = [output, tensor("output").unwrap()].map(|output| output.to_vec::<f32>().unwrap());
        approx::assert_abs_diff_eq!(ours[..], theirs[..], epsilon = 1e-5);
    }
}

/// Compares each step's loss and gradient norm, and how far each tensor moved.
fn assert_same_course(fixture: &Fixture, name: &str, parameters: &Parameters, course: &[[f32; 2]]) {
    let device = parameters.device();
    let what = |part: &str| format!("{part} of {name} on {device:?}, {}", device.description());
    let is_exact = device.precision() == Precision::F32;
    // Adam takes a full step along a gradient near zero, so 16-bit rounding that flips a sign or a ReLU moves single
    // weights far. In mixed precision later norms are therefore left out, and the tensors are judged together.
    assert_eq!(course.len(), 10);
    for (step, (ours, theirs)) in course.iter().zip(fixture.values("course").chunks(2)).enumerate() {
        assert_close(&ours[..1], &theirs[..1], by_precision(device, 1e-5, 1e-2), &what(&format!("loss {step}")));
        if is_exact || step == 0 {
            assert_close(&ours[1..], &theirs[1..], by_precision(device, 1e-4, 2e-2), &what(&format!("norm {step}")));
        }
    }
    let (start, theirs, ours) = (fixture.weights("start."), fixture.weights("end."), parameters.snapshot().unwrap());
    let names: Vec<&String> = start.keys().collect();
    for group in names.chunks(if is_exact { 1 } else { names.len() }) {
        let moved = |end: &Snapshot| -> Vec<f32> {
            group.iter().flat_map(|&name| end[name].1.iter().zip(&start[name].1)).map(|(to, from)| to - from).collect()
        };
        assert_close(&moved(&ours), &moved(&theirs), by_precision(device, 1e-3, 0.15), &what(&format!("{group:?}")));
    }
}

fn a_language_model_trains_alike(device: &Device) {
    for name in ["char_lm_lstm", "char_lm_gru"] {
        let fixture = Fixture::read(name);
        let tokens = fixture.shape("start.output.bias")[0];
        let model = LanguageModel::new(device, &fixture.setting("model"), tokens, 0).unwrap();
        model.parameters().restore(&fixture.weights("start.")).unwrap();

        let (text, rows, steps) = (fixture.ids("text"), fixture.shape("text")[1], model.settings().context);
        let window =
            |first: usize| Field::new(&[steps, rows], 1, text[first * rows..][..steps * rows].to_vec()).unwrap();
        let mut stepper = Stepper::new(&model, fixture.setting("optimizer"), 0).unwrap();
        let mut reports = Vec::new();
        for step in 0..10 {
            let fields = vec![window(step * steps), window(step * steps + 1)];
            let batch = Batch { fields, targets: steps * rows, resets_state: step == 0 };
            reports.extend(stepper.step(&batch, step as u64, fixture.setting("learning_rate")).unwrap());
        }
        reports.extend(stepper.finish().unwrap());
        let course: Vec<_> = reports.iter().map(|step| [step.totals.mean_loss() as f32, step.gradient_norm]).collect();
        assert_same_course(&fixture, name, model.parameters(), &course);
    }
}

fn optimizers_and_batch_norm_train_alike(device: &Device) {
    for name in ["sgd", "adam", "adamw", "rmsprop"] {
        train_classifier(device, name).unwrap();
    }
}

fn train_classifier(device: &Device, name: &str) -> refrain::Result<()> {
    let fixture = Fixture::read(name);
    let mut parameters = Parameters::new(device, 0);
    let first = Dense::new(parameters.scope("a"), 5, 8)?;
    let norm = BatchNorm::new(parameters.scope("norm"), 8)?;
    let last = Dense::new(parameters.scope("b"), 8, 3)?;
    parameters.restore(&fixture.weights("start."))?;

    let x = Tensor::new(device, fixture.shape("x"), fixture.values("x"))?;
    let labels = Tensor::new(device, fixture.shape("labels"), &fixture.ids("labels"))?;
    let logits = |step: usize, mode: &Mode| {
        last.forward(&norm.forward(&first.forward(&x.slice(0, step..step + 1)?)?.tanh()?, mode)?)
    };
    let (mut optimizer, mut course) = (Optimizer::new(&parameters, fixture.setting("optimizer"))?, Vec::new());
    for step in 0..10 {
        let targets = labels.slice(0, step..step + 1)?;
        let loss = logits(step, &Mode::training(device, 0, 0)?)?.cross_entropy(&targets)?.losses.mean_all()?;
        optimizer.minimize(&loss, fixture.setting("learning_rate"))?;
        course.push([loss.to_scalar()?, optimizer.gradient_norm()?]);
    }
    assert_same_course(&fixture, name, &parameters, &course);
    let inferred = logits(0, &Mode::Inference)?.to_vec()?;
    assert_close(&inferred, fixture.values("logits"), by_precision(device, 1e-4, 2e-2), name);
    Ok(())
}
