from stallwatch_agent.errors import UserError as UserError
