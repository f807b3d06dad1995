//! A network between ssh and its sshd: one that is slow, and one that swallows all.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

/// Returns a port that leads to `port`, with that time for a round trip.
pub fn delayed(port: u16, round_trip: Duration) -> u16 {
    listen(move |near| {
        let far = TcpStream::connect(("127.0.0.1", port)).unwrap();
        carry(near.try_clone().unwrap(), far.try_clone().unwrap(), round_trip / 2);
        carry(far, near, round_trip / 2);
    })
}

/// Returns a port that takes connections and never speaks.
pub fn hung() -> u16 {
    listen(|mut caller| drop(thread::spawn(move || std::io::copy(&mut caller, &mut std::io::sink()))))
}

fn listen(serve: impl Fn(TcpStream) + Send + 'static) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || listener.incoming().flatten().for_each(serve));
    port
}

fn carry(mut from: TcpStream, mut to: TcpStream, delay: Duration) {
    let (wire, arrivals) = mpsc::channel();
    to.set_nodelay(true).unwrap();
    thread::spawn(move || {
        let mut buffer = [0; 64 << 10];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let _ = wire.send((Instant::now() + delay, buffer[..length].to_vec()));
        }
    });
    thread::spawn(move || {
        for (due, bytes) in arrivals {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            let _ = to.write_all(&bytes);
        }
        to.shutdown(Shutdown::Write)
    });
}
