//! The program on several GPUs and in several processes. `.ci/multi` runs these, all on this one host.

use std::io::{BufRead, BufReader};
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};

use safetensors::SafeTensors;
use serde_json::Value;

use crate::classify::{moods, small};
use crate::long_texts::{BRIEFLY, long_text};
use crate::replicas::relative_error;
use crate::scratch::{FAILURE, Scratch, WRONG_CALL, number, prose, tiny};
use crate::word_models::LARGE;

const SGD: &str = "--precision f32 --set optimizer.algorithm=sgd --set optimizer.weight_decay=0 \
    --set model.hidden=8 --set model.context=4 --set schedule.decay=constant --set schedule.warmup_steps=0 \
    --data short.txt --valid held_out.txt --test held_out.txt";
/// Carried state, in rows that two devices share unevenly, and that leave one of four without any.
const STREAMS: &str = "--set train.batch_size=3";
/// The last batch of an epoch is mostly padding.
const WINDOWS: &str = "--set train.batch_size=7 --set model.predict=last --set model.cell=gru";
/// Several epochs in both forms.
const TWENTY_STEPS: &str = "--set train.epochs=4 --set train.max_steps=20";

/// Where the program runs: in how many processes, and on which `--device`.
type Place = (usize, &'static str);

fn scratch() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("short.txt", prose(9).chars().take(64).collect::<String>());
    scratch.write("held_out.txt", prose(1));
    scratch
}

fn command(scratch: &Scratch, (processes, device): Place, words: &str) -> Command {
    let alone = scratch.command(&format!("{} --device {device}", words.replace("--device cpu", "")));
    let mut command = Command::new(if processes == 1 { alone.get_program() } else { "mpirun".as_ref() });
    if processes > 1 {
        command.args(["--allow-run-as-root", "--oversubscribe", "--mca", "btl", "self,vader", "-n"]);
        command.arg(processes.to_string()).arg(alone.get_program());
    }
    // The cache is left as it is, so that kernels are compiled once for all tests.
    command.args(alone.get_args()).current_dir(scratch.path("")).stdin(Stdio::null()).env_remove("MLFLOW_TRACKING_URI");
    command
}

#[track_caller]
fn json(scratch: &Scratch, place: Place, words: &str) -> Value {
    let Output { status, stdout, stderr } = command(scratch, place, words).arg("--json").output().unwrap();
    assert!(status.success(), "{place:?} {words}\n{}", String::from_utf8_lossy(&stderr));
    // This also shows that only one process prints.
    serde_json::from_slice(&stdout).unwrap()
}

#[track_caller]
fn train(scratch: &Scratch, place: Place, run: &str, flags: &str) -> Value {
    json(scratch, place, &tiny(&format!("{SGD} {flags} --out {run} --step-log {run}.steps --resume")))
}

/// Each step's loss, and each tensor of the checkpoint, which include the carried state.
#[track_caller]
fn assert_same_course(scratch: &Scratch, run: &str, expected: &str, tensor_limit: f64) {
    let [ours, theirs] = [run, expected].map(|run| scratch.json_lines(&format!("{run}.steps")));
    assert!(ours.len() == theirs.len() && ours.len() >= 12, "{run} has {} steps", ours.len());
    for (ours, theirs) in ours.iter().zip(&theirs) {
        approx::assert_relative_eq!(number(&ours["loss"]), number(&theirs["loss"]), max_relative = 1e-5);
    }
    let files = [run, expected].map(|run| scratch.read(&format!("{run}/checkpoint.safetensors")));
    let [ours, theirs] = [0, 1].map(|at| SafeTensors::deserialize(&files[at]).unwrap());
    for name in theirs.names().into_iter().filter(|name| !name.starts_with("optimizer.")) {
        let values = |file: &SafeTensors| bytemuck::pod_collect_to_vec(file.tensor(name).unwrap().data());
        let error = relative_error(&values(&ours), &values(&theirs));
        assert!(error <= tensor_limit, "{run}: {name} is off by {error:e}");
    }
}

/// Training and `eval` at each of `places`, which has that many devices, give what one `device` does.
fn match_one(device: &'static str, places: &[(Place, usize, &str)]) {
    let scratch = scratch();
    for (index, &(place, devices, form)) in places.iter().enumerate() {
        let (run, reference) = (format!("run-{index}"), format!("one-{}", form.len()));
        let flags = format!("{form} {TWENTY_STEPS}");
        let expected = train(&scratch, (1, device), &reference, &flags);
        let result = train(&scratch, place, &run, &format!("{flags} --set train.accumulate={}", 1 + index % 2));
        assert_eq!((&result["devices"], &result["steps"]), (&devices.into(), &20.into()));
        assert_same_course(&scratch, &run, &reference, 1e-5);
        for scores in [&result["test"], &json(&scratch, place, &format!("eval {run}"))] {
            approx::assert_relative_eq!(
                number(&scores["loss"]),
                number(&expected["test"]["loss"]),
                max_relative = 1e-5
            );
        }
    }
}

/// With blended texts, batch norm, a linear path, a last batch that leaves a device without rows, and resuming.
fn classify_like_one(device: &'static str, place: Place) {
    let scratch = Scratch::new();
    scratch.write("moods.csv", moods(30));
    let flags = "--set optimizer.algorithm=sgd --set optimizer.weight_decay=0 --set balance.method=smote \
        --set model.batch_norm=true --set train.batch_size=7 --set words.max_characters=0 --resume";
    let train = |place, run, epochs| {
        let flags = format!("{flags} --set train.epochs={epochs} --out {run} --step-log {run}.steps");
        json(&scratch, place, &small("classify", &flags))
    };
    train(place, "many", 1);
    let (expected, result) = (train((1, device), "one", 2), train(place, "many", 2));
    // Batch norm cancels most of the gradient of the bias before it, which leaves that bias tiny beside its rounding.
    assert_same_course(&scratch, "many", "one", 5e-4);
    for scores in [&result["test"], &json(&scratch, place, "eval many")] {
        approx::assert_relative_eq!(number(&scores["loss"]), number(&expected["test"]["loss"]), max_relative = 1e-4);
    }
}

#[test]
#[ignore = "needs four GPUs"]
fn a_classifier_matches_one_device_on_gpus() {
    classify_like_one("cuda", (1, "cuda:0,1,2"));
}

#[test]
#[ignore = "needs mpirun and the feature mpi"]
fn a_classifier_matches_one_process_under_mpi() {
    classify_like_one("cpu", (2, "cpu"));
}

/// A run with two rows a device keeps its batch and its rate as it moves from place to place, an epoch at each.
fn resume_elsewhere(device: &'static str, [first, others @ ..]: [Place; 3]) {
    let scratch = scratch();
    let on_two = "--set train.batch_size=4 --set train.learning_rate=0.04 --set train.epochs=3";
    train(&scratch, (1, device), "one", on_two);
    for (epochs, place) in (1..).zip([first].into_iter().chain(others)) {
        train(&scratch, place, "moved", &format!("--set train.batch_per_device=2 --set train.epochs={epochs}"));
    }
    assert_same_course(&scratch, "moved", "one", 1e-5);
}

#[test]
#[ignore = "needs four GPUs"]
fn the_program_matches_one_device_on_gpus() {
    match_one(
        "cuda",
        &[((1, "cuda:0,2"), 2, WINDOWS), ((1, "cuda:3,1,0"), 3, WINDOWS), ((1, "cuda:0,1,2,3"), 4, STREAMS)],
    );
}

#[test]
#[ignore = "needs four GPUs"]
fn words_from_the_token_cache_match_one_device_on_gpus() {
    let scratch = Scratch::new();
    scratch.write("long.txt", long_text());
    let loss = |device: &str| {
        let flags = format!("{BRIEFLY} --data long.txt --precision f32 --set {}", LARGE.join(" --set "));
        number(&scratch.json(&format!("train word-lm-large {flags} --device {device}"))["test"]["loss"])
    };
    approx::assert_relative_eq!(loss("cuda:0,1"), loss("cpu"), max_relative = 1e-3);
}

#[test]
#[ignore = "needs four GPUs"]
fn a_run_resumes_on_another_number_on_gpus() {
    resume_elsewhere("cuda", [(1, "cuda:0,1"), (1, "cuda:0,1,2"), (1, "cuda")]);
}

#[test]
#[ignore = "needs four GPUs"]
fn what_cannot_be_had_is_refused_on_gpus() {
    let scratch = scratch();
    let on = |device: &str| tiny("--data text.txt --out run").replace("--device cpu", &format!("--device {device}"));
    scratch.refuses(&on("cuda:0,99"), FAILURE, "there is no cuda:99");
    scratch.refuses("bench rnn --device cuda:all", WRONG_CALL, "only train, tune and eval use several GPUs");
    assert!(!scratch.path("run").exists());
}

#[test]
fn a_wrong_list_of_gpus_is_refused() {
    let scratch = Scratch::new();
    scratch.refuses("train char-lm --device cuda:1,0,1", WRONG_CALL, "names a GPU twice");
    scratch.refuses("train char-lm --device cuda:0,", WRONG_CALL, "unknown device");
}

#[test]
fn accumulating_changes_nothing() {
    match_one("cpu", &[((1, "cpu"), 1, WINDOWS), ((1, "cpu"), 1, STREAMS)]);
}

#[test]
#[cfg(not(feature = "mpi"))]
fn without_mpi_one_of_several_processes_does_not_train_alone() {
    let scratch = Scratch::new();
    let output = scratch.command(&tiny("--data text.txt")).env("SLURM_STEP_NUM_TASKS", "2").output().unwrap();
    assert!(
        output.status.code() == Some(WRONG_CALL) && String::from_utf8_lossy(&output.stderr).contains("--features mpi")
    );
}

#[test]
#[ignore = "needs mpirun and the feature mpi"]
fn processes_match_one_under_mpi() {
    match_one("cpu", &[((2, "cpu"), 2, STREAMS), ((3, "cpu"), 3, WINDOWS)]);
}

#[test]
#[ignore = "needs mpirun, the feature mpi and exactly four GPUs"]
fn two_processes_with_two_gpus_each_match_one_device() {
    match_one("cuda", &[((2, "cuda:all"), 4, WINDOWS)]);
}

#[test]
#[ignore = "needs mpirun and the feature mpi"]
fn a_run_resumes_on_another_number_under_mpi() {
    resume_elsewhere("cpu", [(2, "cpu"), (3, "cpu"), (1, "cpu")]);
}

#[test]
#[ignore = "needs mpirun and the feature mpi"]
fn an_error_is_told_once_under_mpi() {
    let scratch = scratch();
    for (flags, status, reason) in
        [("--set model.hiden=1", WRONG_CALL, "unknown setting"), ("--data gone", FAILURE, "gone")]
    {
        let output = command(&scratch, (2, "cpu"), &tiny(flags)).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(status) && said.matches(reason).count() == 1, "{said}");
    }
}

/// Sends `signal` to rank 1 of a long run once that has a checkpoint. Returns what was said, and the time until the end.
fn disturb(signal: &str, flags: &str) -> (String, Duration) {
    let scratch = scratch();
    let long = tiny(&format!("{SGD} --out run --resume --set train.epochs=100000 {flags}"));
    let mut command = command(&scratch, (2, "cpu"), &long);
    let mut mpirun = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut said = BufReader::new(mpirun.stderr.take().unwrap()).lines().map(Result::unwrap);
    while !scratch.path("run/weights.safetensors").exists() {
        said.next().expect("it trains");
    }
    let children = Command::new("pgrep").args(["-P", &mpirun.id().to_string()]).output().unwrap().stdout;
    let children = String::from_utf8(children).unwrap();
    let is_rank_1 = |process: &&str| {
        let variables = std::fs::read(format!("/proc/{process}/environ")).unwrap();
        variables.split(|&byte| byte == 0).any(|variable| variable == b"OMPI_COMM_WORLD_RANK=1")
    };
    assert!(Command::new("kill").args([signal, children.lines().find(is_rank_1).unwrap()]).status().unwrap().success());
    let start = Instant::now();
    let said: Vec<String> = said.filter(|line| !line.starts_with("epoch")).collect();
    assert!(!mpirun.wait().unwrap().success());
    let time = start.elapsed();

    // mpirun does not wait for those that it has killed.
    let lives = |process| std::fs::read_to_string(format!("/proc/{process}/stat")).is_ok_and(|it| !it.contains(") Z "));
    while children.lines().any(lives) {
        assert!(start.elapsed() < time + Duration::from_secs(30), "a rank lives on");
        std::thread::sleep(Duration::from_millis(50));
    }
    // The checkpoint is whole: another process takes it up.
    let mut resumed = scratch.command(&long).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(resumed.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.starts_with("resuming after step")) && lines.any(|line| line.starts_with("epoch")));
    resumed.kill().and_then(|()| resumed.wait()).unwrap();
    (said.join("\n"), time)
}

#[test]
#[ignore = "needs mpirun and the feature mpi"]
fn a_killed_rank_ends_the_job_under_mpi() {
    let (said, _) = disturb("-KILL", "");
    assert!(said.contains("rank 1 ") && said.contains("signal 9"), "{said}");
}

#[test]
#[ignore = "needs mpirun and the feature mpi"]
fn a_frozen_rank_ends_the_job_under_mpi() {
    let (said, _) = disturb("-STOP", "--stall-limit 5");
    assert!(said.contains("error: no answer from rank 1 (cpu on "), "{said}");
}

#[test]
#[ignore = "needs mpirun and the feature mpi"]
fn a_signal_to_one_rank_stops_all_cleanly_under_mpi() {
    let (said, _) = disturb("-TERM", "");
    assert!(said.contains("interrupted; nothing is lost"), "{said}");
}

#[test]
#[ignore = "needs mpirun and the feature mpi, and takes a minute"]
fn by_default_a_frozen_rank_ends_the_job_within_a_minute() {
    let (said, time) = disturb("-STOP", "");
    assert!(said.contains("no answer from rank 1") && time < Duration::from_secs(60), "{time:?}: {said}");
}
