//! `refrain generate`.

use std::io::Read;
use std::process::Stdio;

use crate::scratch::{Scratch, WRONG_CALL, parse_lines, prose};

#[test]
fn samples_have_their_length_in_known_characters_and_do_not_affect_each_other() {
    let scratch = Scratch::trained();
    let together = scratch.ok("generate run --prompt ☃fox --length 300 --temperature 0.5,1000 --json");
    assert!(together.err.contains("never seen 1 of"));
    let (samples, known) = (parse_lines(&together.out), prose(200));
    assert_eq!(samples.len(), 2);
    for (sample, temperature) in samples.iter().zip([0.5, 1000.0]) {
        let text = sample["text"].as_str().unwrap();
        assert!(sample["temperature"] == temperature && text.chars().count() == 300, "{sample}");
        assert!(text.chars().all(|character| known.contains(character)), "{text}");

        let alone = format!("generate run --prompt ☃fox --length 300 --temperature {temperature}");
        assert_eq!(scratch.ok(&alone).out, format!("☃fox{text}\n"));
        assert_ne!(scratch.json(&format!("{alone} --seed 1")), *sample);
    }
}

#[test]
fn the_tightest_limits_all_take_the_likeliest_token() {
    let scratch = Scratch::trained();
    let text = |limit: &str| scratch.ok(&format!("generate run --length 60 {limit}")).out;
    assert_eq!(text("--temperature 0"), text("--temperature 2 --top-k 1"));
    assert_eq!(text("--temperature 0"), text("--temperature 2 --top-p 0.001"));
    assert_ne!(text("--temperature 0"), text("--temperature 2"));
    assert_eq!(scratch.json("generate run --length 0")["text"], "");
}

#[test]
fn limits_out_of_range_are_a_wrong_call() {
    let scratch = Scratch::trained();
    let calls = [
        ("--temperature 1,-1", "temperature is -1"),
        ("--temperature nan", "temperature is NaN"),
        ("--top-p 0", "top-p is 0"),
        ("--top-p 1.5", "top-p is 1.5"),
        ("--top-k -1", "--top-k"),
        ("--length 99999999999", "--length"),
    ];
    for (flags, reason) in calls {
        scratch.refuses(&format!("generate run {flags}"), WRONG_CALL, reason);
    }
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let scratch = Scratch::trained();
    let mut command = scratch.command("generate run --length 100000000");
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0; 10]).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}
