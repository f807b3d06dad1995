//! Messages between two processes of gpudibs. Each is one line: a marker, then JSON.
//!
//! A reader skips all other lines, since a login may print anything.

use std::io::{self, BufRead, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

const MARKER: &[u8] = b"@gpudibs ";

pub const LONGEST_FRAME: usize = 16 << 20;

pub fn frame<T: Serialize>(message: &T) -> Vec<u8> {
    let json = serde_json::to_vec(message).expect("messages are structs with text keys");
    [b"\n", MARKER, &json, b"\n"].concat()
}

/// The message in a line, if the line is a frame.
pub fn unframe<T: DeserializeOwned>(line: &[u8]) -> Option<serde_json::Result<T>> {
    line.strip_prefix(MARKER).map(serde_json::from_slice)
}

pub fn send<T: Serialize>(output: &mut impl Write, message: &T) -> io::Result<()> {
    output.write_all(&frame(message))?;
    output.flush()
}

/// The next message, or `None` at the end of the input.
pub fn receive<T: DeserializeOwned>(input: &mut impl BufRead) -> io::Result<Option<T>> {
    loop {
        let mut line = Vec::new();
        input.by_ref().take(LONGEST_FRAME as u64).read_until(b'\n', &mut line)?;
        if !line.ends_with(b"\n") {
            return Ok(None);
        }
        if let Some(message) = unframe(&line) {
            return Ok(Some(message?));
        }
    }
}

pub fn is_frame(line: &[u8]) -> bool {
    line.starts_with(MARKER)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chatter_is_skipped_and_a_cut_frame_is_no_message() {
        let whole = [&b"Welcome!\nno newline"[..], &frame(&"a\nb")].concat();
        assert_eq!(receive::<String>(&mut &whole[..]).unwrap().as_deref(), Some("a\nb"));
        assert_eq!(receive::<String>(&mut &whole[..whole.len() - 1]).unwrap(), None);
    }
}
