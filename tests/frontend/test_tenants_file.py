"""What a `--tenants` file may hold, and how its mistakes are reported."""

import pytest

from paged.commands import parse_settings
from paged_common.settings import FrontendSettings
from paged_frontend.http.access import ApiKeys
from paged_frontend.tenants.file import TenantsFile
from paged_inference_engine import SetupError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_stay_as_they_were_typed(tmp_path, encoding):
    path = tmp_path / "tenants.yaml"
    lines = [
        "- &first {name: équipe, keys: [0123456, no], models: [3.10], min_priority: -5, max_concurrent_requests: 2}",
        "- <<: *first",
        "  name: 007",
        "  keys: clé",
        "  admin: true",
    ]
    path.write_text("\r\n".join(lines), encoding=encoding)
    first, second = TenantsFile(str(path)).tenants
    assert (first.name, first.keys, first.models, first.admin) == ("équipe", ["0123456", "no"], ["3.10"], False)
    assert (second.name, second.keys, second.min_priority, second.admin) == ("007", ["clé"], -5, True)
    assert "0123456" not in repr(first)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must be a list"),
        ("name: a\nkeys: [sesame]", "must be a list"),
        ("- name: a\n  keys: [sesame", "is not YAML: see line 2"),
        ("- sesame", "line 1 must have a name and keys"),
        ("- {keys: [sesame]}", "has no name"),
        ("- {name: a}", "has no keys"),
        ("- {name: a, keys: []}", "bad value for keys: it must not be empty"),
        ("- {name: a, keys: [null]}", "bad value for keys"),
        ("- {name: a, keys: ['sesame ']}", "a header cannot carry"),
        ("- {name: a b, keys: [sesame]}", "bad value for name"),
        ("- {name: a, keys: [sesame], max_concurrent_requests: 0}", "bad value for max_concurrent_requests"),
        ("- {name: a, keys: one, sesame}", "a field that is not one of name, keys, models"),
        ("- name: a\n  keys: [sesame]\n  models:", "gives models no value"),
        ("- name: a\n  keys: [sesame]\n  admin: true\n  name: b\n  keys: [b]", "start each tenant with a hyphen"),
        ("- {name: a, keys: [sesame]}\n- {name: a, keys: [b]}", "line 2 has the name of an earlier one"),
        ("- {name: a, keys: [sesame]}\n- {name: b, keys: [sesame]}", "line 2 has a key that an earlier one has"),
    ],
)
def test_a_mistake_is_named_and_no_key_is_quoted(tmp_path, text, message):
    path = tmp_path / "tenants.yaml"
    path.write_text(text)
    with pytest.raises(SetupError, match=message) as error:
        TenantsFile(str(path))
    assert "sesame" not in str(error.value)


def test_a_server_that_was_meant_to_have_tenants_never_starts_without_them(tmp_path, monkeypatch):
    with pytest.raises(SetupError, match=r"cannot read --tenants .*: No such file"):
        ApiKeys(FrontendSettings(tenants=str(tmp_path / "absent")))
    with pytest.raises(SetupError, match="cannot be used with --api-key"):
        ApiKeys(FrontendSettings(tenants="any", api_key="sesame"))
    with pytest.raises(SetupError, match="must not be empty"):
        parse_settings("serve", ["--tenants", ""])
    monkeypatch.setenv("PAGED_TENANTS", "")
    with pytest.raises(SetupError, match="PAGED_TENANTS is set but empty"):
        FrontendSettings()
