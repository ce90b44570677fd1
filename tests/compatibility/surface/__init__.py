"""Observe the public surface as flat facts. The recorder and the tests run the same observers."""

from compatibility.surface import command_line, python_api, routes, variables

OBSERVERS = (
    python_api.python_names,
    python_api.python_load_options,
    python_api.python_answer_options,
    python_api.python_calls,
    command_line.commands,
    command_line.exit_codes,
    command_line.json_outputs,
    command_line.adapter_outputs,
    command_line.each_document_output,
    command_line.doctor_output,
    command_line.batch_output,
    routes.http,
    routes.other_apis,
    variables.environment,
)
