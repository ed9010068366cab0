//! Reports, `runs`, `export`, and what of MLflow needs no real server. `tests/python` has the real programs.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use refrain::data::{Parts, Source};
use refrain::experiment::{Event, Request, train};
use refrain::{DeviceChoice, DeviceOptions};

use crate::classify::{moods, small};
use crate::download::{response, serve};
use crate::scratch::{FAILURE, Scratch, WRONG_CALL, parse_lines, tiny};

fn with_moods() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("moods.csv", moods(80).replace("cross", "<script>x</script>"));
    scratch
}

#[test]
fn every_kind_of_run_has_a_report_and_plots() {
    let scratch = with_moods();
    let kinds = [
        (tiny("--data text.txt"), "loss accuracy", ["Temperature 0.3", "Temperature 1", "layers.1.rnn.weight_hh_l0"]),
        (small("classify", ""), "loss accuracy confusion", ["on the test part", "best: epoch", "&lt;script&gt;x"]),
        (small("naive-bayes", ""), "confusion", ["on the test part", "test macro-F1", "&lt;script&gt;x"]),
        ("train word2vec --data text.txt".into(), "loss", ["vectors of 100", "model.window", "training"]),
    ];
    for (run, (words, plots, shown)) in kinds.into_iter().enumerate() {
        scratch.ok(&format!("{words} --out {run}"));
        let page = scratch.text(&format!("{run}/report.html"));
        assert!(shown.iter().all(|shown| page.contains(shown)) && page.contains("Finished"), "{page}");
        assert!(
            !page.contains("<script")
                && !page.contains("refresh")
                && page.matches("<svg").count() == plots.split(' ').count()
        );
        assert!(plots.split(' ').all(|plot| page.contains(&scratch.text(&format!("{run}/{plot}.svg")))));
    }
}

#[test]
fn the_report_keeps_up_with_training() {
    let (scratch, stop) = (with_moods(), AtomicBool::new(false));
    let request = Request {
        recipe: "bow-mlp".into(),
        sources: Parts { train: Some(Source::Path(scratch.path("moods.csv"))), ..Default::default() },
        out: Some(scratch.path("run")),
        device: DeviceOptions { choice: DeviceChoice::Cpu, ..Default::default() },
        ..Default::default()
    };
    let shows =
        |text: &str| std::fs::read_to_string(scratch.path("run/report.html")).is_ok_and(|page| page.contains(text));
    let mut wait_after_an_epoch = |event: Event| {
        if let Event::Training(refrain::train::Event::Epoch(progress)) = event
            && progress.history.len() == 2
        {
            let began = Instant::now();
            while !shows("Still training when this page was written, after 1 epoch") {
                assert!(began.elapsed() < Duration::from_secs(60));
                std::thread::sleep(Duration::from_millis(50));
            }
            assert!(shows("Confusion on the validation part"));
            stop.store(true, Ordering::Relaxed);
        }
    };
    train(&request, &stop, &mut wait_after_an_epoch).unwrap();
    assert!(shows("Stopped without scoring the test part, after 2 epochs"));
}

#[test]
fn runs_are_compared_by_what_differs() {
    let scratch = Scratch::new();
    let results = [("slow", "1e-5"), ("deep/fast", "0.02")].map(|(run, rate)| {
        scratch.json(&tiny(&format!("--data text.txt --out runs/{run} --set train.learning_rate={rate}")))
    });
    scratch.write("runs/broken/run.json", "{");
    let printed = scratch.ok("runs --out curves.svg");
    let table: Vec<Vec<&str>> = printed.out.lines().map(|line| line.split_whitespace().take(3).collect()).collect();
    assert_eq!(table, [["run", "train.learning_rate", "epoch"], ["deep/fast", "0.02", "2"], ["slow", "0.00001", "2"]]);
    assert!(printed.err.contains("broken/run.json is damaged"));
    assert!(["deep/fast", "slow"].iter().all(|run| scratch.text("curves.svg").contains(&format!("\n{run}\n"))));

    let lines = parse_lines(&scratch.ok("runs runs/slow --json --out page.html").out);
    assert!(
        lines.len() == 1
            && lines[0]["test"]["loss"] == results[0]["test"]["loss"]
            && lines[0]["settings"]["model.hidden"] == 16
    );
    assert_eq!(scratch.text("page.html").matches("<svg").count(), 4);
    scratch.refuses("runs --out text.txt", WRONG_CALL, "must end in .html or .svg");
    scratch.refuses("runs missing", FAILURE, "cannot list missing");
}

#[test]
fn an_export_replaces_nothing() {
    let scratch = Scratch::trained();
    assert_eq!(scratch.json("export run --to torch --out new/m.st")["vocabulary"], "new/m.st.json");
    scratch.refuses("export run --to onnx --out new/m.st", WRONG_CALL, "exists already");
    scratch.refuses("export run --to torch --out run/weights.safetensors", WRONG_CALL, "exists already");
    scratch.ok("train word2vec --data text.txt --out vectors");
    scratch.refuses("export vectors --to onnx --out v.onnx", WRONG_CALL, "need no export");
}

#[test]
fn the_token_in_a_vector_files_url_stays_out_of_the_run() {
    let (scratch, body) = (with_moods(), b"joy 1 0\ntears 0 1\n");
    let (address, _) = serve(vec![response("200 OK", body.len(), body)]);
    scratch.ok(&small("embedding-mlp", &format!("--vectors http://{address}/v.txt?key=secret --out run")));
    for file in std::fs::read_dir(scratch.path("run")).unwrap().map(|file| file.unwrap().path()) {
        assert!(!String::from_utf8_lossy(&std::fs::read(&file).unwrap()).contains("secret"), "{file:?}");
    }
    assert_eq!(scratch.json("train embedding-mlp --out run --resume --set train.epochs=4 --device cpu")["epochs"], 4);
}

#[test]
fn a_tracking_server_that_fails_costs_nothing_and_no_secret_is_printed() {
    let scratch = with_moods();
    let echo = br#"{"message": "who is hunter2, or bWU6aHVudGVyMg==?"}"#;
    let (address, requests) = serve(vec![response("400 Bad Request", echo.len(), echo)]);
    let call = |words: &str, uri: &str| {
        let output = scratch.command(words).env("MLFLOW_TRACKING_URI", uri).output().unwrap();
        let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(!said.contains("hunter2") && !said.contains("bWU6"), "{said}");
        (output.status.code().unwrap(), said)
    };
    let uri = format!("http://me:hunter2@{address}");
    let (status, said) = call(&small("naive-bayes", "--out run"), &uri);
    assert!(status == 0 && said.contains("refrain send run") && requests.load(Ordering::SeqCst) > 0, "{said}");
    assert_eq!(call("send run", &uri).0, FAILURE);
    let (status, said) = call(&small("naive-bayes", "--out other"), "postgresql://me:hunter2@127.0.0.1/runs");
    assert!(status == 0 && said.contains("must be the http or https address"), "{said}");
    scratch.refuses("send run", WRONG_CALL, "set MLFLOW_TRACKING_URI");
}

#[test]
fn an_upload_is_tried_three_times() {
    let scratch = with_moods();
    scratch.ok(&small("naive-bayes", "--out run"));
    let run = br#"{"runs": [{"info": {"run_id": "1", "artifact_uri": "mlflow-artifacts:/0/1/artifacts"}}]}"#;
    let [fine, busy] = ["200 OK", "504 Gateway Timeout"].map(|status| response(status, run.len(), run));
    for (failures, status) in [(2, 0), (3, FAILURE)] {
        // The search, three batches and the status come before the first file.
        let (address, requests) =
            serve([vec![fine.clone(); 5], vec![busy.clone(); failures], vec![fine.clone(); 99]].concat());
        let output =
            scratch.command("send run").env("MLFLOW_TRACKING_URI", format!("http://{address}")).output().unwrap();
        assert_eq!((output.status.code(), requests.load(Ordering::SeqCst) == 8), (Some(status), failures == 3));
    }
}
