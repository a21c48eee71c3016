"""Decides which connections a list of hosts allows. This module does no I/O."""

from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from sandrun.workflow.hosts import Host, parse_entry

LOCALHOST = ("127.0.0.1", "::1")
_THIS_NETWORK = ip_network("0.0.0.0/8")
_NAT64 = ip_network("64:ff9b::/96")
_CLOUD_METADATA = tuple(map(ip_address, ("100.100.100.200", "168.63.129.16", "fd00:ec2::254", "fd20:ce::254")))


class Blocked(Exception):
    def __init__(self, host: object, reason: str) -> None:
        super().__init__(f"sandrun's sandbox blocked {host}: {reason}")
        self.host = str(host)
        self.reason = reason


def local_kind(text: str) -> str | None:
    """Names the kind of an address that leads to this machine or its link. Private networks do not count."""
    address = ip_address(text)
    if isinstance(address, IPv6Address) and (address.ipv4_mapped or address in _NAT64):
        address = IPv4Address(address.packed[-4:])
    if address.is_loopback or address.is_unspecified or address in _THIS_NETWORK:
        return "loopback"
    if address.is_link_local or address.is_multicast or address in _CLOUD_METADATA:
        return "link-local"
    return None


class AllowList:
    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = list(map(parse_entry, entries))
        for entry in list(self._entries):
            if entry.name == "localhost":
                self._entries += [Host(address, entry.port) for address in LOCALHOST]

    @property
    def loopback_services(self) -> list[Host]:
        """The listed services on loopback. They answer at the same address inside, as clients use no proxy for it."""
        return [each for each in dict.fromkeys(self._entries) if each.is_address and ip_address(each.name).is_loopback]

    def addresses_of(self, service: Host) -> list[str]:
        """Returns the addresses at which to try a loopback service.

        Inside, `localhost` answers on both IPv4 and IPv6, so a client cannot learn that the server has only the other.
        """
        if service.name in LOCALHOST and Host("localhost", service.port) in self._entries:
            return list(dict.fromkeys([service.name, *LOCALHOST]))
        return [service.name]

    def allows(self, target: Host) -> bool:
        if target.name == "localhost":
            return any(self.allows(Host(address, target.port)) for address in LOCALHOST)
        return any(entry.covers(target) for entry in self._entries)

    def usable(self, target: Host, addresses: list[str]) -> list[str]:
        """Returns those of the target's addresses that may be connected to. Raises Blocked if it has only others."""
        usable = [each for each in addresses if not local_kind(each) or self.allows(Host(each, target.port))]
        if addresses and not usable:
            kind = local_kind(addresses[0])
            first = Host(addresses[0], target.port)
            raise Blocked(target, f"it resolves to the {kind} address {first}, which is not listed")
        return usable
