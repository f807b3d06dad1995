//! This host's network interfaces, and `doctor`'s check that other hosts are reached through them.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::Duration;

use gpudibs_locks::Machine;
use gpudibs_policy::{Interface, Network};
use gpudibs_pool::{Host, parallel_map};
use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;

const PATIENCE: Duration = Duration::from_secs(2);

pub fn look(host: &Host) -> io::Result<Network> {
    let mut routes = procfs::net::route().unwrap_or_default();
    routes.retain(|route| route.mask.is_unspecified());
    let default_route = routes.iter().min_by_key(|route| route.metrics).map(|route| &route.iface);
    let interface = |found: InterfaceAddress| {
        found.flags.contains(InterfaceFlags::IFF_UP | InterfaceFlags::IFF_RUNNING).then_some(())?;
        Some(Interface {
            address: ip_of(found.address?)?,
            prefix_length: match ip_of(found.netmask?)? {
                IpAddr::V4(mask) => mask.to_bits().count_ones(),
                IpAddr::V6(mask) => mask.to_bits().count_ones(),
            },
            has_default_route: default_route == Some(&found.interface_name),
            name: Some(found.interface_name),
        })
    };
    let mut interfaces =
        Vec::from_iter(getifaddrs()?.filter_map(interface).filter(|it| !is_link_local(it.address)));
    let named = host.address.as_deref().map(|text| named(text, &interfaces)).transpose()?;
    interfaces.retain(|interface| !interface.address.is_loopback());
    let namespace = std::fs::read_link("/proc/self/ns/net").unwrap_or_default();
    Ok(Network {
        namespace: format!("{} {}", Machine::this().boot_id, namespace.display()),
        interfaces,
        named,
    })
}

/// What a host's `address` means: an interface by its name, by its address, or by a host name that leads to it.
fn named(text: &str, interfaces: &[Interface]) -> io::Result<Interface> {
    let by_name =
        interfaces.iter().filter(|it| it.name.as_deref() == Some(text)).min_by_key(|it| it.address.is_ipv6());
    let by_address = || {
        let resolved =
            || (text, 0).to_socket_addrs().ok()?.map(|found| found.ip()).find(|ip| !ip.is_loopback());
        let address = text.parse().ok().or_else(resolved)?;
        let own = interfaces.iter().find(|it| it.address == address).cloned();
        Some(own.unwrap_or(Interface { name: None, address, prefix_length: 128, has_default_route: false }))
    };
    by_name.cloned().or_else(by_address).ok_or_else(|| {
        io::Error::other(format!("its address in pool.toml, `{text}`, is no interface that is up, and leads to none but the loopback"))
    })
}

fn ip_of(address: SockaddrStorage) -> Option<IpAddr> {
    address
        .as_sockaddr_in()
        .map(|v4| v4.ip().into())
        .or_else(|| address.as_sockaddr_in6().map(|v6| v6.ip().into()))
}

fn is_link_local(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    }
}

/// Greets each caller with the host's name, for as long as this process lives. Returns the port.
pub fn listen(address: IpAddr, host: &str) -> io::Result<u16> {
    let (listener, greeting) = (TcpListener::bind((address, 0))?, host.to_owned());
    let port = listener.local_addr()?.port();
    // A caller that has hung up reports the failure itself.
    let greet = move || {
        listener.incoming().flatten().for_each(|mut caller| drop(caller.write_all(greeting.as_bytes())))
    };
    std::thread::Builder::new().spawn(greet).map(|_| port)
}

/// Those of the hosts that do not answer with their names, each with why.
pub fn unreached(hosts: &[(String, SocketAddr)]) -> Vec<(String, String)> {
    let call = |(host, address): &(String, SocketAddr)| {
        let (stream, mut greeting) = (TcpStream::connect_timeout(address, PATIENCE)?, String::new());
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.take(1024).read_to_string(&mut greeting)?;
        if greeting == *host { Ok(()) } else { Err(io::Error::other("something else answers there")) }
    };
    let outcomes = hosts.iter().zip(parallel_map(hosts, call));
    outcomes.filter_map(|((host, _), outcome)| Some((host.clone(), outcome.err()?.to_string()))).collect()
}
