//! `--forward` and `forward`, to a real web server in the job.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Stdio};

use nix::sys::signal::Signal;

use crate::harness::*;

/// Its answers end by closing the connection. Its child listens too, as a notebook's kernel does.
const SERVER: &str = "import http.server, os, socket, sys
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'x' * 1000000 + b'attempt ' + os.environ['GPUDIBS_ATTEMPT'].encode())
    def log_message(self, *_):
        pass
server = http.server.ThreadingHTTPServer((sys.argv[2], int(sys.argv[1])), Handler)
if os.fork() == 0:
    server.server_close()
    socket.create_server(('127.0.0.1', 0)).accept()
server.serve_forever()";

fn serving(lab: &Lab, port: &str, address: &str) -> String {
    lab.write("work/server.py", SERVER);
    format!("-- /usr/bin/python3 server.py {port} {address}")
}

/// The port in the first address that the command says.
fn port_said_by(command: &mut Child) -> u16 {
    let mut lines = BufReader::new(command.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
    port_in(&lines.find(|line| line.starts_with("http://")).unwrap())
}

fn port_in(text: &str) -> u16 {
    text.split("http://").nth(1).unwrap().split([':', '/']).nth(1).unwrap().parse().unwrap()
}

fn await_page(port: u16, attempt: u32) {
    let get = || {
        let (mut socket, mut page) = (TcpStream::connect(("127.0.0.1", port)).ok()?, String::new());
        socket.write_all(b"GET / HTTP/1.0\r\n\r\n").and_then(|()| socket.read_to_string(&mut page)).ok()?;
        Some(page)
    };
    let expected = format!("\r\n{}attempt {attempt}", "x".repeat(1_000_000));
    eventually("the page has come", || get().is_some_and(|page| page.ends_with(&expected)));
}

fn finds_the_port_and_ends_with_the_job(lab: &Lab, address: &str) {
    let id = lab.run(&format!("submit {}", serving(lab, "0", address))).ok().stdout;
    let mut forward = lab.command(&format!("forward {id}")).spawn().unwrap();
    let port = port_said_by(&mut forward);
    await_page(port, 1);
    lab.run(&format!("cancel {id}")).ok();
    assert_eq!(forward.run().ok().stdout, format!("http://127.0.0.1:{port}/\n"));
    lab.run(&format!("forward {id}")).exits(1).says("nothing to forward");
}

#[test]
fn over_ssh_forward_finds_the_port_at_any_address() {
    finds_the_port_and_ends_with_the_job(&Lab::with_one_gpu().over_ssh(""), "127.0.0.3");
}

#[test]
fn without_the_disk_forward_finds_the_port() {
    finds_the_port_and_ends_with_the_job(
        &Lab::with_one_gpu().over_ssh("").with_unshared(&["a"], ""),
        "0.0.0.0",
    );
}

#[test]
fn on_slurm_forward_finds_the_port() {
    finds_the_port_and_ends_with_the_job(&Lab::on_slurm("").over_ssh(""), "127.0.0.1");
}

#[test]
fn over_ssh_a_port_comes_through_a_jump_host_and_is_back_after_a_drop_and_a_requeue() {
    let lab = Lab::with_one_gpu().over_ssh("");
    lab.share_keys();
    lab.shell("chmod 600 ../ssh/user").ok();
    lab.configure_ssh("Host a\nProxyJump gateway");
    let server = serving(&lab, "{gpudibs.port}", "127.0.0.1");
    let mut run = lab.command(&format!("run --name web --forward {server}")).spawn().unwrap();
    let port = port_said_by(&mut run);
    await_page(port, 1);
    let logins = lab.logins();
    lab.masters().into_iter().for_each(end_process);
    await_page(port, 1);
    assert!(lab.logins() >= logins + 2, "the jump host and the host are both dialled again");
    lab.run("requeue web").ok();
    await_page(port, 2);
    signal(run.id() as i32, Signal::SIGINT);
    run.run().exits(130);
    assert!(TcpStream::connect(("127.0.0.1", port)).is_err());
}

#[test]
fn over_ssh_a_shell_has_its_port_too() {
    let lab = Lab::with_one_gpu().over_ssh("");
    let (terminal, server) = (lab.terminal(100, 24), serving(&lab, "$GPUDIBS_PORT", "127.0.0.1"));
    terminal.enter("gpudibs shell --forward");
    let port = port_in(&terminal.shows("[gpu 0]"));
    terminal.enter(server.trim_start_matches("-- "));
    await_page(port, 1);
}

#[test]
fn a_job_on_this_machine_keeps_its_port_and_can_have_another() {
    let lab = Lab::with_one_gpu();
    let id = lab.run(&format!("submit {}", serving(&lab, "{gpudibs.port}", "127.0.0.1"))).ok().stdout;
    let own = lab.show(&id)["port"].as_u64().unwrap() as u16;
    await_page(own, 1);
    let (other, _kept_from_jobs) = gpudibs_locks::machine_wide::reserve_port().unwrap();
    for (ports, expected) in [(String::new(), own), (format!("{other}:{own}"), other)] {
        let mut forward = lab.command(&format!("forward {id} {ports}")).spawn().unwrap();
        assert_eq!(port_said_by(&mut forward), expected);
        await_page(expected, 1);
        forward.kill().and_then(|()| forward.wait()).unwrap();
    }
    lab.run(&format!("run --forward {own}:80 -- true"))
        .exits(125)
        .says(&format!("cannot listen on port {own}"));
    lab.run(&format!("forward {id} 70000")).exits(2).says("give a port");
}

#[test]
fn as_root_a_port_of_another_network_is_closed_to_other_users() {
    let lab = Lab::with_one_gpu().in_own_networks();
    let id = lab.run(&format!("submit {}", serving(&lab, "8888", "127.0.0.1"))).ok().stdout;
    let mut forward = lab.command(&format!("forward {id} 9000:8888")).stdout(Stdio::null()).spawn().unwrap();
    await_page(port_said_by(&mut forward), 1);
    let get = "exec 3<>/dev/tcp/127.0.0.1/9000; printf 'GET / HTTP/1.0\\r\\n\\r\\n' >&3; cat <&3";
    assert_eq!(lab.program_as(USERS[0], "bash").args(["-c", get]).run().stdout, "");
    lab.run(&format!("cancel {id}")).ok();
    forward.run().ok().says("was turned away");
}

#[test]
fn a_server_that_listens_later_than_its_helper_gets_the_address() {
    let lab = Lab::with_one_gpu().over_ssh("");
    let helper_first = "import os, socket, time
if os.fork() == 0:
    socket.create_server(('127.0.0.1', 0)).accept()
    time.sleep(600)
while not os.path.exists('../gate'):
    time.sleep(0.02)
";
    let command = serving(&lab, "0", "127.0.0.1");
    lab.write("work/server.py", format!("{helper_first}{SERVER}"));
    let id = lab.run(&format!("submit {command}")).ok().stdout;
    let mut forward = lab.command(&format!("forward {id}")).spawn().unwrap();
    let port = port_said_by(&mut forward);
    lab.open_gate();
    assert_eq!(port_said_by(&mut forward), port);
    await_page(port, 1);
    lab.run(&format!("cancel {id}")).ok();
    forward.run().ok();
}
