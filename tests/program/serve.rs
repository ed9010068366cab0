//! The API of `refrain serve`. `tests/python` drives its page.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::classify::{moods, small};
use crate::scratch::{FAILURE, Scratch, number, parse_lines, tiny};

struct Server {
    process: Child,
    /// Host and port.
    address: String,
}

impl Server {
    fn start(scratch: &Scratch, words: &str) -> Self {
        let mut process =
            scratch.with_shared_kernels(&format!("serve {words} --port 0")).stdout(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(process.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        Self { process, address: line.strip_prefix("http://").unwrap().into() }
    }

    fn agent() -> ureq::Agent {
        ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().new_agent()
    }

    fn post(&self, route: &str, body: impl ToString) -> (u16, String) {
        let response =
            Self::agent().post(format!("http://{}/api/{route}", self.address)).send(body.to_string()).unwrap();
        (response.status().as_u16(), response.into_body().read_to_string().unwrap())
    }

    #[track_caller]
    fn json(&self, route: &str, body: Value) -> Value {
        let (status, answer) = self.post(route, body);
        assert_eq!(status, 200, "{answer}");
        serde_json::from_str(&answer).unwrap()
    }

    /// Sends the head of a request and the start of its body.
    fn open(&self, head: &str, body: &str) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.write_all(format!("{head}\r\nConnection: close\r\n\r\n{body}").as_bytes()).unwrap();
        stream
    }

    fn status(&self, head: &str) -> u16 {
        let mut start = [0; 12];
        self.open(head, "").read_exact(&mut start).unwrap();
        str::from_utf8(&start[9..]).unwrap().parse().unwrap()
    }

    fn wait_until_pending(&self, expected: u64, patience: Duration) {
        let (began, url) = (Instant::now(), format!("http://{}/api/models", self.address));
        while serde_json::from_reader::<_, Value>(Self::agent().get(&url).call().unwrap().into_body().into_reader())
            .unwrap()["pending"]
            != expected
        {
            assert!(began.elapsed() < patience);
            thread::sleep(Duration::from_millis(10));
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}

fn answers_as_the_commands_do(device: &str, length: usize) {
    let scratch = Scratch::new();
    scratch.write("moods.csv", moods(80));
    scratch.ok(&tiny("--data text.txt --precision f32 --out writer"));
    scratch.ok(&small("classify", "--out moods"));
    scratch.ok("train word2vec --data text.txt --out vectors");
    let server = &Server::start(&scratch, &format!("writer moods vectors --device {device} --threads 1"));
    let texts = ["joy", "tears and fury and the day", "", "北京 it was"];
    let expect = |(seed, text): (usize, &'static str)| {
        let run = |words: &str, last: &str| -> Value {
            serde_json::from_slice(&scratch.command(words).arg(last).output().unwrap().stdout).unwrap()
        };
        let sample = run(&format!("generate writer --json --length {} --seed {seed} --prompt", length + seed), text);
        (seed, text, sample, run("predict moods --json", text))
    };
    let clients = Vec::from_iter(texts.into_iter().cycle().take(8).enumerate().map(expect));
    thread::scope(|scope| {
        for (seed, text, sample, line) in clients {
            scope.spawn(move || {
                let asked = json!({"prompt": text, "length": length + seed, "seed": seed, "stream": true});
                let pieces = parse_lines(&server.post("generate", asked).1);
                assert!(pieces.len() > 1);
                assert_eq!(
                    pieces.iter().map(|piece| piece["text"].as_str().unwrap()).collect::<String>(),
                    sample["text"]
                );
                let ours = &server.json("predict", json!({"texts": ["the", text]}))["predictions"][1];
                approx::assert_abs_diff_eq!(
                    number(&ours["probabilities"]["sad"]),
                    number(&line["probabilities"]["sad"]),
                    epsilon = 1e-5
                );
            });
        }
    });
    let neighbours = parse_lines(&scratch.ok("vectors similar vectors fox --top 3 --json").out);
    let ours = server.json("similar", json!({"word": "fox", "count": 3}));
    assert!((0..3).all(|at| ours["neighbours"][at]["word"] == neighbours[at]["word"]));
    assert_eq!(server.json("generate", json!({"length": 0}))["text"], "");
    assert_eq!(server.json("predict", json!({"texts": []}))["predictions"], json!([]));

    // The search goes through several texts at once, and `generate` through one.
    let next =
        |prompt: &str| parse_lines(&scratch.ok(&format!("generate writer --next 99 --json --prompt {prompt}")).out);
    let share = |prompt: &str, is_wanted: &dyn Fn(&str) -> bool| -> f64 {
        next(prompt)
            .iter()
            .filter(|line| is_wanted(line["token"].as_str().unwrap()))
            .map(|line| number(&line["probability"]))
            .sum()
    };
    let goes_on = share("jumps", &|token| token.chars().all(char::is_alphanumeric));
    let expected = share("jum", &|token| token == "p") * share("jump", &|token| token == "s") * (1.0 - goes_on);
    let best = &server.json("next", json!({"prompt": "jum", "count": 2}))["suggestions"][0];
    assert_eq!(best["text"], "ps");
    approx::assert_abs_diff_eq!(number(&best["probability"]), expected, epsilon = 1e-4);
}

#[test]
fn concurrent_clients_get_what_the_commands_print() {
    answers_as_the_commands_do("cpu", 600);
}

#[test]
#[ignore = "needs a CUDA device"]
fn concurrent_clients_get_what_the_commands_print_on_cuda() {
    answers_as_the_commands_do("cuda", 9);
}

#[test]
fn a_bad_request_is_told_why() {
    let scratch = Scratch::trained();
    let server = Server::start(&scratch, "run ./run/../run --device cpu");
    let requests = [
        ("generate", json!({}), 400, "more than one language model"),
        ("generate", json!({"model": "other"}), 404, "no language model called 'other'"),
        ("predict", json!({"texts": ["a"]}), 404, "no classifier"),
        ("predict", json!({"texts": vec![""; 1025]}), 400, "the limit is 1024"),
        ("predict", json!({"text": "a"}), 400, "unknown field `text`"),
        ("generate", json!({"length": 10_001}), 400, "the limit is 10000"),
        ("generate", json!({"length": -1}), 400, "length"),
        ("generate", json!({"temperature": -1}), 400, "the temperature is -1"),
        ("next", json!({"prompt": "é".repeat(10_001)}), 400, "the limit is 10000"),
        ("similar", json!({"word": "a", "count": 101}), 400, "the limit is 100"),
        ("elsewhere", json!({}), 404, "no such path"),
    ];
    for (route, body, status, reason) in requests {
        let answer = server.post(route, body);
        assert!(answer.0 == status && answer.1.contains(reason), "{reason}: {answer:?}");
    }
    assert_eq!(server.post("generate", "{").0, 400);
    let post = "POST /api/generate HTTP/1.1\r\nHost: localhost";
    assert_eq!(server.status(&format!("{post}\r\nContent-Length: 1048577")), 413);
    assert_eq!(server.status(&format!("{post}\r\nOrigin: http://site.example\r\nContent-Type: text/plain")), 415);
    for (host, status) in [
        ("LocalHost:1", 200),
        ("127.0.0.1", 200),
        ("[::1]:80", 200),
        ("site.example", 403),
        ("localhost.example", 403),
        ("", 403),
    ] {
        assert_eq!(server.status(&format!("GET / HTTP/1.1\r\nHost: {host}")), status, "{host}");
    }
    scratch.refuses(
        &format!("serve run --port {}", server.address.split(':').nth(1).unwrap()),
        FAILURE,
        "cannot listen on",
    );
    scratch.refuses("serve missing --port 0", FAILURE, "cannot open the run missing");
}

#[test]
fn a_full_queue_refuses_and_a_client_that_leaves_frees_its_place() {
    let scratch = Scratch::new();
    scratch.write("one.txt", "fox");
    // It would take minutes to write all that is asked for.
    let large = "--set model.hidden=1500 --set model.context=1 --set train.max_steps=1 --valid one.txt --test one.txt";
    scratch.ok(&tiny(&format!("--data text.txt {large} --out run --json")));
    let server = Server::start(&scratch, "run --queue 2 --device cpu --threads 1");
    let clients = [true, false].map(|stream| {
        let body = json!({"length": 10_000, "stream": stream}).to_string();
        server.open(&format!("POST /api/generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}", body.len()), &body)
    });
    server.wait_until_pending(2, Duration::from_secs(60));
    assert_eq!(server.post("generate", "{}").0, 503);
    drop(clients);
    server.wait_until_pending(0, Duration::from_secs(20));
    assert_eq!(server.post("generate", json!({"length": 1})).0, 200);
}
