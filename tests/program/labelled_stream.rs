//! Streaming texts to classify.

use refrain::data::Source;
use refrain::experiment::stream_texts;

use crate::labelled::{gzip, quote};
use crate::scratch::Scratch;

/// The chunks that were handed on, and the error if there was one.
fn stream(name: &str, content: impl AsRef<[u8]>, column: Option<&str>) -> (Vec<Vec<String>>, Option<String>) {
    let (scratch, mut chunks) = (Scratch::new(), Vec::new());
    scratch.write(name, content);
    let outcome = stream_texts(Some(&Source::Path(scratch.path(name))), column, None, &mut |_| (), &mut |texts| {
        chunks.push(texts.iter().map(str::to_owned).collect());
        Ok(())
    });
    (chunks, outcome.err().map(|error| error.to_string()))
}

#[test]
fn every_row_gives_one_text() {
    let files = [
        ("a.txt", "one, two\r\n\r\nthree", None),
        ("a.csv", "id,text\n1,\"one, two\"\n\n2,\n3,three\n", None),
        ("a.csv", "Text\none, two\n\nthree\n", None),
        ("a.csv", "\"one, two\"\n\nthree\n", None),
        ("a.txt", "a;b\n1;one, two\n;\n3;three\n", Some("b")),
        ("a.txt", "text\tlabel\none, two\t\n\tx\nthree\tx\n", None),
        ("a.jsonl", "{\"text\": \"one, two\"}\n{\"text\": null}\n{\"text\": \"three\"}\n", None),
        ("a.txt", "__label__a __label__b one, two\n\nthree\n", None),
    ];
    for (name, content, column) in files {
        let (chunks, error) = stream(name, content, column);
        assert_eq!((chunks.concat(), error), (["one, two", "", "three"].map(String::from).into(), None), "{content}");
    }
    assert_eq!(stream("a.txt", "", None), (Vec::new(), None));
}

#[test]
fn rows_survive_the_cuts_between_pieces() {
    let texts: Vec<String> = (0..90_000).map(|row| format!("北{row} \"é\",\r\n{}", "x".repeat(row % 23))).collect();
    let table = "text,id\r\n".to_owned() + &texts.iter().map(|text| quote(text) + ",1\r\n").collect::<String>();
    let utf16: Vec<u8> = format!("\u{feff}{table}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for content in [gzip(&table), utf16] {
        let (chunks, error) = stream("a.csv", content, None);
        assert!(error.is_none() && chunks.concat() == texts && chunks.iter().all(|chunk| chunk.len() < 10_000));
    }
    let (chunks, error) = stream("a.csv", table + "a,b,c\r\n", None);
    assert!(chunks.concat() == texts && error.unwrap().starts_with("line 180002 of"));
}

#[cfg(unix)]
#[test]
fn a_pipe_is_answered_line_by_line() {
    use std::io::Write;
    use std::os::fd::AsRawFd;

    let (reader, mut writer) = std::io::pipe().unwrap();
    writeln!(writer, "hello, there").unwrap();
    let (pipe, mut writer) = (Source::Path(format!("/dev/fd/{}", reader.as_raw_fd()).into()), Some(writer));
    let (mut heard, mut replies) = (Vec::new(), ["", "héllo"].into_iter());
    // Each line is written only once the one before has come through.
    let each = &mut |texts: &refrain::data::Texts| {
        heard.extend(texts.iter().map(str::to_owned));
        match replies.next() {
            Some(reply) => writeln!(writer.as_ref().unwrap(), "{reply}").unwrap(),
            None => writer = None,
        }
        Ok(())
    };
    stream_texts(Some(&pipe), None, None, &mut |_| (), each).unwrap();
    assert_eq!(heard, ["hello, there", "", "héllo"]);
}
