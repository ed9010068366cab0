//! `--data URL`, against a server of the test's own on the loopback address.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use crate::inputs::gzip;
use crate::scratch::{FAILURE, Scratch, prose, tiny};

pub fn response(status: &str, length: usize, body: &[u8]) -> Vec<u8> {
    [format!("HTTP/1.1 {status}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n").as_bytes(), body].concat()
}

/// Gives `responses` in turn, and counts the requests. It keeps its port until the tests end.
pub fn serve(responses: Vec<Vec<u8>>) -> (SocketAddr, Arc<AtomicUsize>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, requests) = (listener.local_addr().unwrap(), Arc::new(AtomicUsize::new(0)));
    let counter = requests.clone();
    thread::spawn(move || {
        for (stream, response) in listener.incoming().zip(responses.iter().cycle()) {
            let mut stream = stream.unwrap();
            let mut request = BufReader::new(&stream);
            let head = request.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty());
            let length =
                head.filter_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok()).last();
            request.read_exact(&mut vec![0; length.unwrap_or(0)]).unwrap();
            counter.fetch_add(1, Ordering::SeqCst);
            stream.write_all(response).unwrap();
        }
    });
    (address, requests)
}

#[test]
fn a_url_is_downloaded_once_and_its_secrets_stay_out_of_the_run() {
    let (scratch, body) = (Scratch::trained(), gzip(&prose(200)));
    let (address, requests) = serve(vec![response("200 OK", body.len(), &body)]);
    for run in ["first", "second"] {
        let printed = scratch.ok(&tiny(&format!("--data http://me:secret@{address}/text.gz?key=secret --out {run}")));
        assert!(scratch.same_weights("run", run));
        let manifest = String::from_utf8(scratch.read(&format!("{run}/run.json"))).unwrap();
        assert!(printed.err.contains("/text.gz") && !(printed.err + &manifest).contains("secret"));
    }
    scratch.ok("train char-lm --out first --resume --set train.epochs=3 --device cpu");
    assert_eq!(requests.load(Ordering::SeqCst), 1);
}

#[test]
fn a_failed_download_is_not_kept() {
    let (scratch, text) = (Scratch::trained(), prose(200));
    let (address, _) = serve(vec![
        response("404 Not Found", 0, b""),
        response("200 OK", text.len(), &text.as_bytes()[..2000]),
        response("200 OK", 2 << 40, b""),
        response("200 OK", text.len(), text.as_bytes()),
    ]);
    let call = tiny(&format!("--data http://{address}/text.txt --out fetched"));
    for reason in ["404", "cannot download", "too large"] {
        scratch.refuses(&call, FAILURE, reason);
    }
    scratch.ok(&call);
    assert!(scratch.same_weights("run", "fetched"));
}
